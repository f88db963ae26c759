"""What a loader remembers of its run, so that `batch_at` can load an earlier batch again."""

from __future__ import annotations

import json
import operator
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any, NamedTuple

from tfmpload.cursor.params import as_text
from tfmpload.cursor.passes import Pass
from tfmpload.cursor.status.fields import damaged
from tfmpload.plans.plan import Position, Positions
from tfmpload.samples.draws import NO_PARAMS
from tfmpload.system.locks import new_lock

STATUS_KEY = "earlier_params"

_MOST_STATUS_CHARACTERS = 4096
_MOST_KEPT = 1000
_KEPT_WHOLE = 3  # The latest landmarks keep all that their plans know, which may be much.


class Settings(NamedTuple):
    """What a batch depends on, beside its place and the exclusions."""

    params: str = NO_PARAMS
    hook_calls: int | None = None  # As `EpochHooks.calls`.


class Landmark(NamedTuple):
    """From here to the next one, each batch has followed the one before."""

    step: int
    plan: Positions
    position: Position


class EarlierParams(NamedTuple):
    """What a status of that step says of the steps before it."""

    step: int
    since: list[tuple[int, Settings]]

    @classmethod
    def of(cls, status: Any) -> EarlierParams | None:
        """Raises StatusError."""
        status = status[0] if isinstance(status, (list, tuple)) and status else status
        if not isinstance(status, Mapping) or (saved := status.get(STATUS_KEY)) is None:
            return None
        try:
            since = [(operator.index(first), Settings(as_text(p))) for first, p in saved["since"]]
            return cls(operator.index(saved["step"]), sorted(since))
        except (TypeError, ValueError, LookupError):
            raise damaged(STATUS_KEY, saved, "a step, and pairs of a step and params") from None


class History:
    """Any thread may call it. A step that is read again replaces all from there on."""

    def __init__(self) -> None:
        self._landmarks: list[Landmark] = []
        self._settings = [(0, Settings())]  # Each with its first step.
        self._reader: tuple[Pass, int] | None = None  # The latest, with the step of its count 0.
        self._lock = new_lock()

    @property
    def end(self) -> int:
        """The step after the latest that has been read."""
        reader = self._reader
        return reader[1] + reader[0].steps(reader[0].read) if reader else 0

    def note(self, own: Pass, steps: int, position: Position, settings: Settings) -> None:
        """The pass has read the batch at this position, which lies so many steps into it."""
        step = own.plan.global_step(position)
        with self._lock:
            self._reader = own, step - steps
            self._add(Landmark(step, own.plan, position))
            self._settings = [each for each in self._settings if each[0] < step][-_MOST_KEPT:]
            if not self._settings or self._settings[-1][1] != settings:
                self._settings.append((step, settings))

    def encode(self, plan: Positions, position: Position, params: str) -> dict[str, Any] | None:
        """The params before this position, for its status. None if its `params` imply them."""
        step, implied = plan.global_step(position), _implied(plan, position, Settings(params))
        with self._lock:
            earlier = [each for each in self._settings if each[0] < step]
        if not step or earlier == [implied]:
            return None
        since, room = list[Any](), _MOST_STATUS_CHARACTERS
        for first, (params, hook_calls) in reversed(earlier):
            if hook_calls is not None or (room := room - len(params) - 16) < 0:
                break
            since.insert(0, [first, json.loads(params)])
        return {"step": step, "since": since}

    def restore(
        self, plan: Positions, position: Position, settings: Settings, saved: EarlierParams | None
    ) -> None:
        """After `set_status`. Under another batch size, the saved steps no longer apply."""
        step = plan.global_step(position)
        with self._lock:
            is_same_run = bool(self._landmarks) and self._landmarks[-1].plan.seed == plan.seed
            if not is_same_run or step > self.end:
                self._landmarks, self._reader = [], None
                if saved is None:
                    self._settings = [_implied(plan, position, settings)]
                elif saved.step == step and saved.since and settings.hook_calls is None:
                    self._settings = list(saved.since)
                else:
                    self._settings = [(_first_known(plan, position, settings), settings)]
            self._add(Landmark(step, plan, position))

    def add_earliest(self, landmark: Landmark) -> None:
        with self._lock:
            if self._landmarks and landmark.step < self._landmarks[0].step:
                self._landmarks.insert(0, landmark)

    def landmark_for(self, step: int) -> Landmark | None:
        """The last one up to this step, or else the earliest."""
        with self._lock:
            place = bisect_right(self._landmarks, step, key=lambda each: each.step)
            return self._landmarks[max(place - 1, 0)] if self._landmarks else None

    def settings_at(self, step: int) -> Settings | None:
        """None if they are not known."""
        with self._lock:
            place = bisect_right(self._settings, step, key=lambda each: each[0])
            return self._settings[place - 1][1] if place else None

    def _add(self, landmark: Landmark) -> None:
        landmarks = self._landmarks
        while landmarks and landmarks[-1].step >= landmark.step:
            landmarks.pop()
        landmarks.append(landmark)
        if (place := len(landmarks) - _KEPT_WHOLE - 1) >= 0:
            old = landmarks[place]
            if (lasting := old.plan.lasting(old.position)) is None:
                del landmarks[place]
            else:
                landmarks[place] = old._replace(position=lasting)
        del landmarks[:-_MOST_KEPT]


def _implied(plan: Positions, position: Position, settings: Settings) -> tuple[int, Settings]:
    """By a status that says nothing of earlier params. If it has none now, it has never had any."""
    return 0 if settings == Settings() else _first_known(plan, position, settings), settings


def _first_known(plan: Positions, position: Position, settings: Settings) -> int:
    """The step from which the settings of this position must have held."""
    is_by_step = plan.is_endless or settings.hook_calls is not None
    return plan.global_step(position) - (0 if is_by_step else plan.batch_idx(position))
