"""A loader's whole status: the position that its codec writes, and what holds for any source."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from tfmpload.chunks.checker import Checker
from tfmpload.chunks.options import LoadOptions
from tfmpload.cursor.exclusions import STATUS_KEY, Exclusions
from tfmpload.cursor.history import STATUS_KEY as EARLIER_KEY
from tfmpload.cursor.history import History
from tfmpload.cursor.params import Params, as_text
from tfmpload.cursor.status.fields import MOST_REPLAYED_EPOCHS, Place, Status, count_in, damaged
from tfmpload.cursor.status.mix import SAVED_AS
from tfmpload.errors import StatusError
from tfmpload.plans.streams.mix import Mix
from tfmpload.plans.streams.seeds import seed_digests
from tfmpload.plans.streams.stream import Stream
from tfmpload.samples.draws import NO_PARAMS
from tfmpload.samples.hints import DtypeHints
from tfmpload.sources.columns import columns_of, unwrapped
from tfmpload.sources.content import has_rows
from tfmpload.sources.hooks import EpochHooks
from tfmpload.sources.reached import reached_digests


class Codec(Protocol):
    """Writes and reads the body of a status: the place in one kind of plan."""

    def encode(self, place: Place, *, ids: bool = False) -> Status: ...

    def fitted(self, status: Any) -> Any:
        """What `decode` is to get: the same, unless a `Mix` has gained or lost sources since."""

    def decode(self, status: Any, current: Place) -> Place:
        """Raises StatusError if it is damaged, or is not about the batches of `current`."""

    def changed_sources(self, status: Any) -> list[Any]:
        """Those that show other rows than they did for a status that `decode` has taken."""


class Envelope:
    """Its keys are left out where they have nothing to say."""

    def __init__(
        self,
        codec: Codec,
        params: Params,
        exclusions: Exclusions,
        history: History,
        checker: Checker,
        options: LoadOptions,
        hooks: EpochHooks | None,
    ) -> None:
        self._reached = _digests(options)  # Now, before a pass changes anything.
        self._codec, self._params, self._checker, self._hooks = codec, params, checker, hooks
        self._exclusions, self._history, self._options = exclusions, history, options

    def encode(self, place: Place, *, ids: bool = False) -> Status:
        status, (plan, position, _) = self._codec.encode(place, ids=ids), place
        if (current := self._params.at(plan, position)) != NO_PARAMS:
            status["params"] = json.loads(current)
        if (latest := self._params.latest) != current:
            status["next_params"] = json.loads(latest)
        if self._hooks is not None and self._hooks.calls is not None:
            status["hook_calls"] = self._hooks.calls
        elif earlier := self._history.encode(plan, position, current):
            status[EARLIER_KEY] = earlier
        if self._exclusions.current is not None:
            status[STATUS_KEY] = self._exclusions.encode(plan.global_step(position))
        if self._reached:
            status["reached"] = dict(self._reached)
        hints = self._checker.hints if self._checker.declared is None else {}
        if hints and (status["epoch"] or status["batch_idx"]):
            status["forms"] = {name: [dtype, [*sizes]] for name, (dtype, sizes) in hints.items()}
        return status

    def decode(self, status: Any, current: Place) -> Place:
        """Takes the params and the exclusions too. Raises StatusError, and then changes nothing."""
        is_list = isinstance(status, (list, tuple))  # Of all hosts, whose exclusions may differ.
        statuses = list(map(self._codec.fitted, status if is_list else [status]))
        bodies = list(map(_body, statuses))
        place = self._codec.decode(bodies if is_list else bodies[0], current)
        self.check_data(own := statuses[0])
        excluded = self._exclusions.decode(statuses)
        params = _params(own, "params", NO_PARAMS)
        latest, hints = _params(own, "next_params", params), _hints(own)
        if self._hooks is not None:
            is_stated, most = "hook_calls" in own, 2 * MOST_REPLAYED_EPOCHS
            self._hooks.calls = count_in(own, "hook_calls", 1, most) if is_stated else None
        if own.get("format", 1) > 1:  # Others say nothing of them.
            self._params.restore(params, latest)
            self._exclusions.restore(excluded)
        if self._checker.first is None and self._checker.declared is None:
            self._checker.hints = hints
        return place

    def check_data(self, status: Any) -> None:
        """Raises StatusError if a status that fits otherwise is of other rows."""
        if not isinstance(saved := status.get("reached", {}), Mapping):
            raise damaged("reached", saved, "a dict of digests")
        reached = _digests(self._options, status[SAVED_AS]) if SAVED_AS in status else self._reached
        alike = [saved[key] == own for key, own in reached.items() if key in saved]
        # What an object of the user's shows may be a log or a cache. `reached` leaves those out.
        changed = self._codec.changed_sources(status)
        columns = [column for source in changed for column in columns_of(unwrapped(source))]
        if not all(alike) or any(map(has_rows, columns)) or (changed and not alike):
            raise StatusError(
                "The status was saved with other rows than this loader has, or with these in "
                "another order: in the source, or in an array or a list that the loading code "
                "uses. If the data is split or shuffled without a seed, going on would train on "
                "rows that were held out. Seed that step. To keep the weights and begin the data "
                "anew, restore only the model, and leave out set_status."
            )


def _body(status: Any) -> Any:
    if not isinstance(status, Mapping) or "format" not in status:
        return status
    return {key: value for key, value in status.items() if key != STATUS_KEY}


def _digests(options: LoadOptions, numbers: list[int | None] | None = None) -> dict[str, str]:
    """`numbers` are those that the sources had when a status was saved."""
    sources = options.source.sources if isinstance(options.source, Mix) else [options.source]
    roots = {"load": options.load}
    numbered = zip(numbers or range(len(sources)), sources, strict=True)
    for number, source in sorted((n, each) for n, each in numbered if n is not None):
        is_stream = isinstance(source, Stream)
        roots[f"source{number or ''}"] = source.parts if is_stream else source
        roots[f"read{number or ''}"] = source.read if is_stream else None
    return reached_digests(roots) | seed_digests(roots)


def _params(status: Mapping[str, Any], key: str, default: str) -> str:
    try:
        return as_text(status[key]) if key in status else default
    except (TypeError, ValueError):
        raise damaged(key, status[key], "a dict of JSON values") from None


def _hints(status: Mapping[str, Any]) -> DtypeHints:
    forms = status.get("forms", {})
    try:
        hints = {name: (np.dtype(str(d)).name, list(sizes)) for name, (d, sizes) in forms.items()}
        for _, sizes in hints.values():
            np.empty((0, *[size or 0 for size in sizes]))
    except (AttributeError, TypeError, ValueError, SyntaxError):
        raise damaged("forms", forms, "a dtype and sizes for each name") from None
    return hints
