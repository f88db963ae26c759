"""Proxies for the large lists and dicts inside the user's objects, which all workers share.

In a worker, one acts as what it stands for, and passes `isinstance`. It keeps the changes that are
made to its items. For whatever it can't do in packed form, it becomes a real list or dict.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import copy
import itertools
import operator
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfmpload.script.walk import ATOMS, LONG, Reach
from tfmpload.sources.packed import FEWEST_ITEMS, Estimate, FlatList, estimate, pack

_PRIVATE_BYTES = 16 << 20  # So much may stay as it is, which is quicker to read.
_LARGE_ITEM_BYTES = 1 << 15
_MOST_LENT = 64
_MOST_CACHED = 1 << 15
_MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict)
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_MISSING: Any = object()


class _Items:
    """Packed items that can be changed. Any of a worker's threads may call it."""

    def __init__(self, packed: FlatList) -> None:
        self._packed = packed
        self._changed: dict[int, Any] = {}
        self._lent: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self._lock = threading.RLock()

    def get(self, place: int) -> Any:
        with self._lock:
            if (item := self._changed.get(place, self._lent.get(place, _MISSING))) is _MISSING:
                item = self._packed[place]
                if not _is_immutable(item):
                    self._lent[place] = item
                    self._take_back()
            return item

    def set(self, place: int, item: Any) -> None:
        with self._lock:
            self._lent.pop(place, None)
            self._changed[place] = item

    def _take_back(self) -> None:
        """Forgets the oldest items that have been lent, unless they are changed or still in use."""
        codec = self._packed.codec
        for _ in range(2 if len(self._lent) > _MOST_LENT else 0):
            place, item = self._lent.popitem(last=False)
            if sys.getrefcount(item) > _UNUSED:
                self._lent[place] = item
                continue
            with contextlib.suppress(Exception):
                # Equal items need not pickle alike, but those that were made alike do.
                now, stored = codec.encode(item), self._packed.encoded(place)
                if now == stored or now == codec.encode(codec.decode(stored)):
                    continue
            self._changed[place] = item


def _unused_count() -> int:
    item: list[None] = []
    return sys.getrefcount(item)


_UNUSED = _unused_count()


def _is_immutable(item: Any) -> bool:
    kinds = map(type, item) if isinstance(item, tuple) else [type(item)]
    return all(kind in ATOMS or issubclass(kind, np.number) for kind in kinds)


class _Proxy:
    def __init__(self, empty: Any, values: FlatList, *more: Any) -> None:
        self.__setstate__((empty, values, *more))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._state, self._empty, self._length = state, state[0], len(state[1])
        self._items = _Items(state[1])
        self._real: Any = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (type(self),), self._state

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._empty)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._empty, name):
            raise AttributeError(name)
        return getattr(self._made_real(), name)

    def __copy__(self) -> Any:
        return copy.copy(self._made_real())

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._made_real(), memo)

    @abc.abstractmethod
    def _made_real(self) -> Any:
        """A list or dict of its own with the same items, which it stands for from now on."""


class SharedList(_Proxy, Sequence[Any]):
    def __len__(self) -> int:
        return self._length if self._real is None else len(self._real)

    def __getitem__(self, index: Any) -> Any:
        if self._real is not None:
            return self._real[index]
        places = range(self._length)[index]
        if isinstance(places, range):
            return type(self._empty)(map(self._items.get, places))
        return self._items.get(places)

    def __setitem__(self, index: Any, item: Any) -> None:
        if self._real is None and type(self._empty) is list and not isinstance(index, slice):
            self._items.set(range(self._length)[index], item)
        else:
            self._made_real()[index] = item

    def _made_real(self) -> Any:
        if self._real is None:
            self._real = self[:]
        return self._real


class SharedDict(_Proxy, Mapping[Any, Any]):
    """Its keys are strings or integers, and are found by their sorted hashes."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state)
        self._keys, self._hashes, self._places = state[2:]
        self._added = copy.copy(self._empty)  # As a defaultdict, it also makes missing values.
        self._cached: dict[Any, int] = {}

    def __len__(self) -> int:
        return self._length + len(self._added) if self._real is None else len(self._real)

    def __iter__(self) -> Iterator[Any]:
        if self._real is not None:
            return iter(dict.keys(self._real))
        return itertools.chain(map(self._keys.__getitem__, range(self._length)), self._added)

    def __contains__(self, key: Any) -> bool:
        if self._real is not None:
            return key in self._real
        return self._place(key) >= 0 or key in self._added

    def __getitem__(self, key: Any) -> Any:
        if self._real is not None:
            return self._real[key]
        return self._items.get(place) if (place := self._place(key)) >= 0 else self._added[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._real is not None:
            self._real[key] = value
        elif (place := self._place(key)) >= 0:
            self._items.set(place, value)
        else:
            self._added[key] = value

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def _place(self, key: Any) -> int:
        if (place := self._cached.get(key)) is None:
            if len(self._cached) >= _MOST_CACHED:
                self._cached.clear()
            at, place = self._hashes.searchsorted(wanted := _hash(key)), -1
            while place < 0 and at < self._length and self._hashes[at] == wanted:
                place = int(self._places[at]) if self._keys[self._places[at]] == key else -1
                at += 1
            self._cached[key] = place
        return place

    def _made_real(self) -> Any:
        if self._real is None:
            real = copy.copy(self._empty)
            real.update(self.items())
            self._real = real
        return self._real


def _on_the_real_one(operation: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(*operands: Any) -> Any:
        real = [
            each._made_real() if type(each) in (SharedList, SharedDict) else each
            for each in operands
        ]
        result = operation(*(reversed(real) if is_reflected else real))
        return operands[0] if result is real[0] else result

    return method


for _name in ("add", "mul", "or", "eq", "lt", "le", "gt", "ge", "iadd", "imul", "ior", "delitem"):
    setattr(_Proxy, f"__{_name}__", _on_the_real_one(getattr(operator, f"__{_name}__")))
for _name in ("add", "mul", "or"):
    setattr(_Proxy, f"__r{_name}__", _on_the_real_one(getattr(operator, f"__{_name}__"), True))


def _hash(key: Any) -> int:
    """The same in every process."""
    return zlib.crc32(key.encode("utf-8", "surrogatepass")) if isinstance(key, str) else hash(key)


def shared_containers(reach: Reach) -> dict[int, Any]:
    """Proxies for the largest containers that the code reaches, by the ids of these."""
    found: dict[int, tuple[float, Any, Sequence[Any], Estimate]] = {}
    covered: set[int] = set()
    for visit in reach.visits:
        value, kind = visit.value, type(visit.value)
        if kind not in (list, tuple, *_MAPPINGS) or len(value) < FEWEST_ITEMS:
            continue
        holders = list(visit.holders())
        if covered & set(map(id, holders)) or any(map(_pickles_itself, holders)):
            continue
        guess = estimate(items := list(value.values()) if kind in _MAPPINGS else value)
        if len(value) > LONG or guess.item_bytes <= _LARGE_ITEM_BYTES:  # Or else those inside it.
            covered.add(id(value))
            keys = sys.getsizeof(next(iter(value))) * len(value) if kind in _MAPPINGS else 0
            nbytes = guess.item_bytes * len(value) + keys + sys.getsizeof(value)
            found[id(value)] = nbytes, value, items, guess
    left, proxies = sum(each[0] for each in found.values()), {}
    for nbytes, value, items, guess in sorted(found.values(), key=lambda each: -each[0]):
        if left > _PRIVATE_BYTES and (proxy := _proxy(value, items, guess)) is not None:
            proxies[id(value)], left = proxy, left - nbytes
    return proxies


def _pickles_itself(holder: Any) -> bool:
    """Such code may hand the container to C, which takes no proxy."""
    bases = [base for base in type(holder).__mro__ if base.__module__ not in _STANDARD_HOLDERS]
    return any(name in vars(base) for base in bases for name in _PICKLING)


_STANDARD_HOLDERS = ("builtins", "collections", "functools", "types")


def _proxy(value: Any, items: Sequence[Any], guess: Estimate) -> _Proxy | None:
    is_mapping = type(value) in _MAPPINGS
    if is_mapping and not all(issubclass(k, (str, int, np.integer)) for k in set(map(type, value))):
        return None
    if (values := pack(items, guess)) is None:
        return None
    if not is_mapping:
        return SharedList(type(value)(), values)
    keys, hashes = list(value), np.fromiter(map(_hash, value), np.int64, len(value))
    factory = [value.default_factory] if type(value) is collections.defaultdict else []
    if (packed_keys := pack(keys, estimate(keys))) is None:
        return None
    places = np.argsort(hashes, kind="stable")
    return SharedDict(type(value)(*factory), values, packed_keys, hashes[places], places)
