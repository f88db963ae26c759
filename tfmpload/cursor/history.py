"""What a loader remembers of its run, so that `batch_at` can load an earlier batch again."""

from __future__ import annotations

import threading
from bisect import bisect_right
from typing import NamedTuple

from tfmpload.cursor.passes import Pass
from tfmpload.plans.plan import Position, Positions
from tfmpload.samples.draws import NO_PARAMS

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


class History:
    """Any thread may call it. A step that is read again replaces all from there on."""

    def __init__(self) -> None:
        self._landmarks: list[Landmark] = []
        self._settings = [(0, Settings())]  # Each with its first step.
        self._reader: tuple[Pass, int] | None = None  # The latest, with the step of its count 0.
        self._lock = threading.RLock()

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

    def restore(self, plan: Positions, position: Position, settings: Settings) -> None:
        """After `set_status`. Of the steps before, it tells the settings only within its epoch."""
        step = plan.global_step(position)
        with self._lock:
            is_same_run = bool(self._landmarks) and self._landmarks[-1].plan.seed == plan.seed
            if not is_same_run or step > self.end:
                first = step - plan.batch_idx(position)
                first = step if plan.is_endless or settings.hook_calls is not None else first
                self._landmarks, self._reader = [], None
                self._settings = [(0 if settings == Settings() else first, settings)]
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
