"""A digest of a source and a `load`, which is the same in each run of the same script.

A pickle won't do: it holds line numbers, random class ids and sets in the order of their hashes,
and only the name of a function that can be imported.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import hashlib
import os
import pickle
import random
import stat
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfmpload.checks import is_a
from tfmpload.preloading import code
from tfmpload.samples.arrays import Array
from tfmpload.snapshot.importing import InFile
from tfmpload.sources.arrays import ArrowRows, is_arrow_column
from tfmpload.sources.columns import Wrapper, columns_of, is_plain
from tfmpload.sources.inputs import may_be_path, names_in_column, stamps_of

_ATOMS = {type(None), bool, int, float, complex, range, type(Ellipsis)}
_GLOBAL_GENERATORS = (random.seed.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_BLOCK_BYTES = 1 << 24
_DEEPEST = 40
_LARGE_DICT = 1000  # A smaller one is more likely a configuration, or an object's attributes.
_MOST_SETTINGS = 10_000  # Each is looked up on disk.
_MOST_FOLDERS = 16  # Each costs a look-up for every name in an item.
_TABLE_LIBRARIES = ("pyarrow", "polars", "datasets")
_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
_LIBRARY_GENERATORS = (
    ("torch", "Generator"),
    ("keras.random", "SeedGenerator"),
    ("tensorflow.python.ops.stateful_random_ops", "Generator"),
)


class Fingerprint(NamedTuple):
    """The fingerprint, and the names of files that were met on the way to it.

    The fingerprint covers code and values, but not files' times or the states of generators.
    """

    digest: str
    item_names: set[str]  # In the items of a source that is a plain list, array or table.
    held_names: set[str]  # In the tables that the code holds, and those of open HDF5 files.
    folders: list[str]  # Those that the code holds as settings.

    def held_files(self) -> dict[str, int]:
        """The stamps of those that exist or may appear. Any item may be made from any of them."""
        names = sorted(self.held_names)
        return dict(found for name in names for found in stamps_of(name, self.folders))

    def file_newer_than(self, path: str | os.PathLike[str]) -> str | None:
        """For a file of format 1, which doesn't say what it was made from."""
        written = os.stat(path).st_mtime_ns
        for name in self.item_names | self.held_names:
            for file, found in stamps_of(name, self.folders):
                if found and os.stat(file).st_mtime_ns > written:
                    return file
        return None


def identify(source: Any, load: Any) -> Fingerprint:
    # A shorter list of `load`'s holds settings, such as the path of a log that each run changes.
    items, loading = _Walk(), _Walk(shortest_table=len(source))
    digest = _digest(source, items, load, loading)
    folders = list(filter(os.path.isdir, {**loading.settings, **items.settings}))[:_MOST_FOLDERS]
    for walk in (items, loading):
        walk.names.update(*(names_in_column(column, folders) for column in walk.columns))
    item_names = items.names if all(map(_gives_its_rows, columns_of(source))) else set()
    held = ((loading.names | items.names) - item_names) | items.open_files | loading.open_files
    return Fingerprint(digest, item_names, held, folders)


def _gives_its_rows(column: Any) -> bool:
    """Whether each name that it holds is in an item. Code of the user's may keep one to itself."""
    while is_a(column, "datasets", "Column"):
        column = column.source
    if is_a(column, "datasets", "Dataset"):
        return bool(column.format["type"] != "custom")
    is_table = type(column) is ArrowRows or is_a(column, "pandas.api.extensions", "ExtensionArray")
    return is_plain(column) or is_table or bool(_compiled_columns(column))


def _compiled_columns(value: Any) -> list[Any]:
    """Those of a table or a column whose pickled state doesn't show its strings."""
    if is_a(value, "datasets.table", "Table"):
        return list(value.columns)
    if is_a(value, "polars", "DataFrame"):
        return list(value.get_columns())
    return [value] if is_arrow_column(value) or is_a(value, "polars", "Series") else []


def released_fingerprint(source: Any, load: Any) -> str:
    """That of files of format 1, which also covers files' times and the states of generators."""
    return _digest(source, _Walk(in_format_1=True, stamps=True), load, _Walk(in_format_1=True))


def _digest(source: Any, items: _Walk, load: Any, loading: _Walk) -> str:
    return _joined("", [items.whole([*columns_of(source), source]), loading.whole([load])]).hex()


class _Walk:
    def __init__(
        self, *, shortest_table: int = 0, in_format_1: bool = False, stamps: bool = False
    ) -> None:
        """A table is a list, an array or a large dict that may have a row for each item."""
        self.names: set[str] = set()  # The strings in tables that may be paths.
        self.settings: dict[str, None] = {}  # The strings outside of tables, in order.
        self.columns: list[Any] = []  # Tables too, whose strings are not among the `names`.
        self.open_files: set[str] = set()
        self._in_format_1, self._stamps = in_format_1, stamps
        self._seen: dict[int, tuple[Any, bytes]] = {}  # It holds the value, to keep its id taken.
        self._shortest_table, self._is_in_table = shortest_table, False
        self._depth = 0
        self._put_off: list[Any] = []

    def whole(self, values: list[Any]) -> bytes:
        self._put_off = values  # It grows while it is read.
        return self._all("whole", values, True)

    def digest(self, value: Any, is_item: bool = False) -> bytes:
        """`is_item`: the value is in a list or an array, and not some object's setting."""
        kind = type(value)
        if kind in _ATOMS:
            return repr(value).encode()
        if isinstance(value, (str, os.PathLike)):
            text = value if isinstance(value, str) else os.fsdecode(value)
            plain, is_path = str.__str__(text), text is not value or may_be_path(text)
            if self._is_in_table or (is_item and not self._shortest_table):
                if is_path:
                    self.names.add(plain)
            elif len(self.settings) < _MOST_SETTINGS:
                self.settings[plain] = None
            stamped = _stamp(plain) if self._stamps and is_item and is_path else ""
            return ascii((kind.__name__, plain, stamped)).encode()
        if kind is tuple:
            return self._all("tuple", value, is_item)
        if id(value) not in self._seen:
            if self._depth == _DEEPEST:  # A long chain of helpers would overflow the stack.
                self._put_off.append(value)
                return b"later"
            self._seen[id(value)] = value, b"cycle"
            outer = self._depth, self._is_in_table
            self._depth += 1
            self._seen[id(value)] = value, self._first_look(value, is_item)
            self._depth, self._is_in_table = outer
        return self._seen[id(value)][1]

    def _all(self, label: str, values: Iterable[Any], is_item: bool = False) -> bytes:
        return _joined(label, (self.digest(value, is_item) for value in values))

    def _first_look(self, value: Any, is_item: bool) -> bytes:
        kind = type(value)
        if kind is list:
            self._is_in_table |= len(value) >= self._shortest_table
            return self._all("list", value, True)
        if kind is dict:
            self._is_in_table |= len(value) >= max(self._shortest_table, _LARGE_DICT)
            is_unordered = not self._in_format_1 and _is_table_of_methods(value)
            entries = sorted(value.items()) if is_unordered else value.items()
            return self._all("dict", entries, is_item)
        if isinstance(value, (set, frozenset)):
            return _joined("set", sorted(map(self.digest, value)))
        if kind in (bytes, bytearray, pickle.PickleBuffer):
            return _joined("bytes", [value])
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if kind is InFile:
            return self._all("file", (value.name, code.of_file(value.path)))
        if (parts := code.parts_of(value, self._in_format_1)) is not None:
            self._is_in_table = False
            return self._all("code", parts)
        if str(kind.__module__).startswith(_TABLE_LIBRARIES):
            self.columns += [c for c in _compiled_columns(value) if len(c) >= self._shortest_table]
        is_record = is_item and isinstance(value, (tuple, dict))
        return self._all("object", (kind, *self._state(value)), is_record)

    def _state(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, Wrapper) and hasattr(value, "_fingerprinted"):
            return tuple(value._fingerprinted(in_format_1=self._in_format_1))
        if is_a(value, "h5py", "HLObject") and value:
            self.open_files.add(path := value.file.filename)
            return value.name, path, _stamp(path) if self._in_format_1 else ""
        if self._in_format_1:
            return _pickled_state(value)
        if _is_seeded_for_each_item(value) or value is os.environ:
            return ()
        if is_a(value, "numba.core.dispatcher", "Dispatcher"):  # Its pickle has a random id.
            return value.py_func, value.targetoptions
        if is_a(value, "keras.layers", "Layer"):
            return _layer_settings(value), *_pickled_state(value)
        kind: type = type(value)
        if derived := code.cached_properties(kind):
            return tuple(
                {k: v for k, v in part.items() if k not in derived} if type(part) is dict else part
                for part in _pickled_state(value)
            )
        return _pickled_state(value)

    def _array(self, array: Array) -> bytes:
        label = f"{array.dtype}{array.shape}"
        if array.dtype.hasobject or array.dtype.kind == "U":
            self._is_in_table |= array.size >= self._shortest_table
            return self._all(label, array.ravel().tolist(), True)
        return _joined(label, _blocks(np.atleast_1d(array)))


def _is_table_of_methods(table: dict[Any, Any]) -> bool:
    """Its order is without meaning, and albumentations fills one in the order of a set."""
    return all(type(k) is str and type(v) is types.MethodType for k, v in table.items())


def _is_seeded_for_each_item(value: Any) -> bool:
    return isinstance(value, _GENERATORS) or any(is_a(value, *k) for k in _LIBRARY_GENERATORS)


def _layer_settings(layer: Any) -> Any:
    """Without names, which Keras numbers by how many layers the process has made."""

    def unnamed(config: Any) -> Any:
        if isinstance(config, dict):
            return {key: unnamed(value) for key, value in config.items() if key != "name"}
        return tuple(map(unnamed, config)) if isinstance(config, (list, tuple)) else config

    if is_a(layer, "keras", "Model"):  # Its own config refers to its layers by their names.
        return tuple(map(_layer_settings, layer.layers))
    try:
        return type(layer), unnamed(layer.get_config())
    except Exception:  # A layer of the user's need not have one.
        return type(layer)


def _pickled_state(value: Any) -> tuple[Any, ...]:
    """What pickle would save of an object, but for those of which that differs in each run."""
    if any(value is generator for generator in _GLOBAL_GENERATORS):
        return ()
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        flat = value.detach().cpu().to_dense().contiguous().reshape(-1)
        return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
    if (keras := sys.modules.get("keras")) and isinstance(value, keras.layers.Layer):
        return tuple(value.get_weights())
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
    except Exception:  # A lock, an open file, or an object that refuses to be pickled.
        return (getattr(value, "__dict__", None),)
    if isinstance(reduced, str):
        return (reduced,)
    return tuple(list(part) if isinstance(part, Iterator) else part for part in reduced)


def _stamp(path: str) -> str:
    """For format 1, the size and time of the file that a string names, if it names one."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return f"{status.st_size} {status.st_mtime_ns}"
    return ""


def _blocks(array: Array) -> Iterator[Any]:
    """The bytes of an array, without a copy of all of it."""
    rows = max(1, _BLOCK_BYTES * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array) if array.nbytes else 0, rows):
        yield np.ascontiguousarray(array[start : start + rows]).reshape(-1).view(np.uint8)


def _joined(label: str, parts: Iterable[Any]) -> bytes:
    digest = hashlib.sha256(label.encode())
    for part in parts:
        data = part.raw() if isinstance(part, pickle.PickleBuffer) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.digest()
