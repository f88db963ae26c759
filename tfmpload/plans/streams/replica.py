"""A copy of an iterable for one pass, and what that pass changes in it for the next.

An iterable may count its epochs, or go on drawing from its own generator. Any worker may read the
next pass, and so may a resumed run. So those changes travel with the position, as JSON.
"""

from __future__ import annotations

import ast
import copy
import json
import numbers
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from tfmpload.checks import is_a
from tfmpload.errors import without_secrets
from tfmpload.plans.streams import hugging_face
from tfmpload.script import state
from tfmpload.script.kinds import Kinds
from tfmpload.script.walk import LONG, Reach, Visit

_MOST_CHARACTERS = 1 << 16
_MOST_COUNTERS = 16  # A container with more holds data.

Changes = dict[str, Any]  # By path: a number or a short text, {"order": ...} or {"state": ...}.


class Carried(NamedTuple):
    """How the iterable differs at the start of `epoch` from the one that the user gave."""

    epoch: int = 0
    changes: str = "{}"
    reseeds: bool = False  # The run began under a release that seeded all of its generators.


class Replica:
    """`copied` has the ids of the original's parts that it has copies of."""

    def __init__(self, original: Any) -> None:
        self.iterable, self.copied = _copy_of(original)
        originals = {id(visit.value) for visit in _own_visits(original)}
        self._holders = {
            visit.path: (visit.value, state.entries_of(visit.value))
            for visit in _own_visits(self.iterable)
            if id(visit.value) not in originals
        }
        kinds = Kinds()
        found = {path: kinds.of(holder) for path, (holder, _) in self._holders.items()}
        self.generators = {path: (*g, g[1].state(g[0])) for path, g in found.items() if g}
        self._members = {id(each): _members(each) for each, _ in self._holders.values()}
        self._marks = {id(each): state.mark_of(each) for each, _ in self._holders.values()}

    def changes(self) -> tuple[Changes, bool]:
        """Since it was copied. True if those are all."""
        changes: Changes = {}
        is_whole, permuted = True, set[int]()
        for path, (generator, kind, first) in self.generators.items():
            if (now := kind.state(generator)) != first:
                changes[path] = {"state": repr(now)}
        for path, (holder, before) in self._holders.items():
            if id(holder) in permuted:
                continue
            entries = state.entries_of(holder)
            is_whole &= state.mark_of(holder) == self._marks[id(holder)]
            for key, value in entries.items():
                old = before.get(key, state.MISSING)
                if (order := _order(self._members.get(id(old)), _members(value))) is not None:
                    changes[f"{path} {key}"] = {"order": order}
                    permuted.add(id(old))
                elif not state.is_same(old, value):
                    is_data = isinstance(holder, (list, dict, deque)) and (
                        old is state.MISSING or len(holder) > _MOST_COUNTERS
                    )
                    if _is_small(value) and not is_data:
                        changes[f"{path} {key}"] = np.asarray(value).item()
                    else:
                        is_whole = False
        if len(json.dumps(changes)) > _MOST_CHARACTERS:
            return {path: each for path, each in changes.items() if type(each) is not dict}, False
        return changes, is_whole

    def apply(self, changes: Changes) -> None:
        """A change to a part that the iterable no longer has is passed over."""
        for path, change in changes.items():
            if path in self.generators:
                generator, kind, _ = self.generators[path]
                kind.restore(generator, ast.literal_eval(change["state"]))
        for path, (holder, before) in self._holders.items():
            own = {
                k.removeprefix(f"{path} "): c
                for k, c in changes.items()
                if k.startswith(f"{path} ")
            }
            keys = {str(key): key for key in before}
            for name, change in own.items():
                key = keys.get(name, name)
                if type(change) is not dict:
                    state.set_entry(holder, key, change)
                elif "order" in change and (members := self._members.get(id(before.get(key)))):
                    _fill(before[key], [members[place] for place in change["order"]])

    def seed(self, path: str, seed: bytes) -> None:
        generator, kind, _ = self.generators[path]
        kind.seed(generator, seed)


def _own_visits(iterable: Any) -> list[Visit]:
    """What it holds, without code and data. A Hugging Face stream keeps nothing from a pass."""

    def is_end(value: Any) -> bool:
        return state.is_code(value) or _is_data(value) or hugging_face.is_dataset(value)

    own: dict[int, Visit] = {}
    for visit in Reach({"self": iterable}).visits:
        is_held = visit.value is iterable or (visit.holder and id(visit.holder.value) in own)
        if is_held and not is_end(visit.value):
            own[id(visit.value)] = visit
    return list(own.values())


def _copy_of(iterable: Any) -> tuple[Any, set[int]]:
    """Large data and handles are shared with the original."""
    visits = Reach({"self": iterable}).visits[1:]
    shared = {id(visit.value): visit.value for visit in visits if _is_data(visit.value)}
    holders = {id(visit.holder.value) for visit in visits if visit.holder}
    for _ in range(2):
        try:
            return copy.deepcopy(iterable, memo := dict(shared)), memo.keys() - shared.keys()
        except Exception:
            leaves = (visit.value for visit in visits if id(visit.value) not in holders)
            shared |= {id(leaf): leaf for leaf in leaves if not _can_copy(leaf, shared)}
    return copy.copy(iterable), set()


def _can_copy(value: Any, shared: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(shared))
    except Exception:
        return False
    return True


def _is_data(value: Any) -> bool:
    if isinstance(value, np.ndarray) or is_a(value, "torch", "Tensor"):
        return bool(value.nbytes > 8 * LONG)
    if is_a(value, "datasets", "Dataset") or is_a(value, "pandas", "DataFrame"):
        return True
    return isinstance(value, (list, tuple, dict)) and len(value) > LONG


def _is_small(value: Any) -> bool:
    if type(value) is str:
        return len(value) < LONG and without_secrets(value) == value
    return value is None or isinstance(value, (numbers.Real, np.bool_))


def _members(value: Any) -> list[Any] | None:
    """Of a sequence that can be shuffled in place."""
    if _is_data(value):
        return None
    if isinstance(value, (list, deque)):
        return list(value)
    return list(value.copy()) if isinstance(value, np.ndarray) and value.ndim else None


def _order(before: list[Any] | None, after: list[Any] | None) -> list[int] | None:
    """Where the members have come from, if they are the same ones in another order."""
    if before is None or after is None or len(before) != len(after):
        return None
    places: dict[object, deque[int]] = {}
    for place, member in enumerate(before):
        places.setdefault(_identity(member), deque()).append(place)
    order = [own.popleft() for each in after if (own := places.get(_identity(each)))]
    return order if len(order) == len(after) and order != sorted(order) else None


def _identity(member: Any) -> object:
    return member.tobytes() if isinstance(member, (np.ndarray, np.generic)) else id(member)


def _fill(sequence: Any, members: list[Any]) -> None:
    for place, member in enumerate(members):
        sequence[place] = member
