"""The values of `set_params`, and which of them hold in which epoch."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tfmpload.errors import shown
from tfmpload.plans.plan import Position, Positions
from tfmpload.samples.draws import NO_PARAMS

_MOST_BYTES = 1 << 20  # They go along with every task.
_EPOCHS_KEPT = 1000  # No consumer lags so many epochs behind the loader's reader.


class Params:
    """All values are JSON texts. Each attribute is replaced in one step, so any thread may look."""

    def __init__(self) -> None:
        self.latest = NO_PARAMS  # For the next pass.
        # The next pass goes on with a restored one, and so keeps its values, if it starts midway.
        self.is_resuming = False
        self._since = {0: NO_PARAMS}  # By the epoch from which they have held.

    @property
    def are_used(self) -> bool:
        return self.latest != NO_PARAMS

    def set(self, text: str) -> None:
        self.latest, self.is_resuming = text, False

    def restore(self, current: str, latest: str) -> None:
        self._since, self.latest, self.is_resuming = {0: current}, latest, True

    def of_next_pass(self, plan: Positions, position: Position) -> str:
        return self.at(plan, position) if self.is_resuming else self.latest

    def begin_pass(self, plan: Positions, position: Position) -> str:
        return self._hold(plan.epoch_of(position), self.of_next_pass(plan, position))

    def begin_epoch(self, epoch: int) -> str:
        """For a resumed pass that turns out to be this later epoch."""
        return self._hold(epoch, self.latest)

    def _hold(self, epoch: int, text: str) -> str:
        earlier = [pair for pair in self._since.items() if pair[0] < epoch][-_EPOCHS_KEPT:]
        if not earlier or earlier[-1][1] != text:
            earlier.append((epoch, text))
        self._since = dict(earlier)
        return text

    def at(self, plan: Positions, position: Position) -> str:
        """Those of the batch at this position."""
        if not is_midway(plan, position) or (plan.is_endless and not self.is_resuming):
            return self.latest
        epoch, since = plan.epoch_of(position), self._since
        return since[max((first for first in since if first <= epoch), default=min(since))]


def is_midway(plan: Positions, position: Position) -> bool:
    """Whether the position lies within a pass."""
    return plan.is_midway(position) or (plan.is_endless and plan.global_step(position) > 0)


def as_text(params: Any) -> str:
    """Raises TypeError or ValueError unless JSON keeps them as they are."""
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict, not {shown(params)}.")
    try:
        text = json.dumps(dict(params), allow_nan=False, default=_from_numpy)
        _check_keys(params)
    except (TypeError, ValueError, RecursionError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"params must be JSON values, as a status keeps them: {error}.") from None
    if len(text) > _MOST_BYTES:
        raise ValueError(
            f"params take {len(text):,} bytes as JSON, and the limit is {_MOST_BYTES:,}. Write "
            "large values to a file, and pass its name."
        )
    return text


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{shown(value)} is none")
    return value.tolist()


def _check_keys(value: Any) -> None:
    if isinstance(value, Mapping):
        if others := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"the key {shown(others[0])} is no string")
        value = list(value.values())
    for part in value if isinstance(value, (list, tuple)) else ():
        _check_keys(part)
