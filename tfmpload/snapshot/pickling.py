"""Pickles the user's code and data for the workers."""

from __future__ import annotations

import functools
import importlib
import io
import linecache
import mmap
import os
import pickle
import random
import sys
import types
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np
from numpy.random.mtrand import get_bit_generator

from tfmpload.samples.arrays import Array
from tfmpload.samples.draws import python_generator, torch_generator
from tfmpload.script.files import namespace
from tfmpload.script.kinds import is_image_iterator
from tfmpload.script.walk import CACHED_FUNCTION, is_importable
from tfmpload.snapshot.payload import Payload
from tfmpload.sources import pydataset

if sys.version_info >= (3, 14):
    import annotationlib

_COMPARED_BYTES = 4 << 20


def pack(
    value: Any,
    what: str,
    proxies: Mapping[int, Any] | None = None,
    modules: set[str] | None = None,
) -> Payload:
    """Raises a TypeError that calls the value `what`, if it can't be pickled.

    `proxies` go in the place of the objects that have those ids. With any, open it by `unpack`.
    The modules that the pickle refers to are added to `modules`.
    """

    def pickler(*arguments: Any, **options: Any) -> Pickler:
        kind = functools.partial(_SwappingPickler, proxies) if proxies else Pickler
        made: Pickler = kind(*arguments, **options)
        made.modules = modules
        return made

    try:
        return Payload.of(value, functools.partial(dumps_with, pickler))
    except Exception as error:
        raise TypeError(
            f"{what} can't be sent to the workers: {type(error).__name__}: {error}\n"
            "It holds or refers to something that can't be pickled, such as an open file, a lock "
            "or a connection. Create that inside setup() or load(), or pass num_workers=0."
        ) from error


def unpack(payload: Payload) -> Any:
    return _Unpickler(io.BytesIO(payload.parts[0]), buffers=payload.parts[1:]).load()


def pickle_alike(first: Any, second: Any) -> bool:
    """False also for values that are too large to compare, or contain themselves."""
    files = _SmallFile(), _SmallFile()
    try:
        for value, file in zip((first, second), files, strict=True):
            pickler = Pickler(file, 4)
            pickler.fast = True  # Without a memo, it doesn't matter which strings are one object.
            pickler.dump(value)
    except Exception:
        return first is second
    return files[0].getvalue() == files[1].getvalue()


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() > _COMPARED_BYTES:
            raise OverflowError
        return super().write(data)


def dumps_with(make_pickler: Any, value: Any, protocol: int, **options: Any) -> bytes:
    file = io.BytesIO()
    make_pickler(file, protocol, **options).dump(value)
    return file.getvalue()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    modules: set[str] | None = None

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), types.ModuleType):
            name = namespace(value).get("__name__", "")
            if self.modules is not None:
                self.modules.add(name)
            if sys.modules.get(name) is value and type(value) is not types.ModuleType:
                return importlib.import_module, (name,)  # cloudpickle knows only the plain class.
        elif self.modules is not None and callable(value):
            is_code = type(value) is types.FunctionType or issubclass(type(value), type)
            module = value.__module__ if is_code else namespace(value).get("__module__")
            if isinstance(module, str) and (not is_code or is_importable(value)):
                self.modules.add(module)
        # After `from random import choice`, a copy of the generator behind it would go unseeded.
        if isinstance(value, random.Random) and value is python_generator():
            return _python_generator, ()
        if type(value) is random.SystemRandom:  # It refuses to be pickled, though it has no state.
            return random.SystemRandom, ()
        if isinstance(value, np.random.RandomState) and value is _numpy_generator():
            return _numpy_generator, ()
        if value is get_bit_generator():
            return _numpy_bit_generator, ()
        if isinstance(value, np.ndarray):
            return _reduce_array(value)
        if (torch := sys.modules.get("torch")) and (reduced := _reduce_torch(value, torch)):
            return reduced
        if (h5py := sys.modules.get("h5py")) and isinstance(value, (h5py.Dataset, h5py.Group)):
            return reduce_hdf5(value)
        if pydataset.is_keras_base(value):
            return pydataset.proxy, ()
        if is_image_iterator(value):
            return pydataset.reduce_image_iterator(value)
        if value is getattr(sys.modules.get("absl.flags"), "FLAGS", self):
            return _absl_flags, ()
        if type(value) is types.CodeType:  # cloudpickle drops the file name that tracebacks show.
            parts = self.dispatch_table[types.CodeType](value)
            return _code, (*parts, value.co_filename, _lines_in_memory(value))
        if type(value) is CACHED_FUNCTION and not is_importable(value):
            # Pickle knows it only by name, and the workers don't run the user's script.
            return _cached, (value.__wrapped__, value.cache_parameters())
        if sys.version_info >= (3, 14):
            if type(value) is annotationlib.ForwardRef:  # It holds the scope that lacks its name.
                return str, (value.__forward_arg__,)
            if type(value) is types.FunctionType and not is_importable(value):
                value = _with_plain_annotations(value)
        return super().reducer_override(value)


class _SwappingPickler(Pickler):
    def __init__(self, proxies: Mapping[int, Any], *arguments: Any, **options: Any) -> None:
        self._proxies = proxies
        super().__init__(*arguments, **options)

    def persistent_id(self, value: Any) -> Any:
        return self._proxies.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        # A closure or lambda from a module that the worker imports keeps that module's globals.
        if type(value) is types.FunctionType and id(value.__globals__) in self._proxies:
            self.globals_ref[id(value.__globals__)] = value.__globals__
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, proxy: Any) -> Any:
        return proxy


def _with_plain_annotations(function: Any) -> Any:
    """Pickling evaluates them. If they name what is undefined, a twin has them as text."""
    if sys.version_info >= (3, 14):
        try:
            annotationlib.get_annotations(function)
        except Exception:
            code, defaults = function.__code__, function.__defaults__
            twin = types.FunctionType(
                code,
                function.__globals__,
                None,
                defaults,
                function.__closure__,
                function.__kwdefaults__,
            )
            for name in ("__module__", "__name__", "__qualname__", "__doc__", "__dict__"):
                setattr(twin, name, getattr(function, name))
            twin.__annotations__ = annotationlib.get_annotations(
                function, format=annotationlib.Format.STRING
            )
            return twin
    return function


def _python_generator() -> Any:
    """Through the module, whose first use has a worker seed this generator from then on."""
    return random.seed.__self__  # type: ignore[attr-defined]


def _absl_flags() -> Any:
    return importlib.import_module("absl.flags").FLAGS


def _numpy_bit_generator() -> Any:
    return get_bit_generator()


def _numpy_generator() -> Any:
    return np.random.rand.__self__  # type: ignore[attr-defined]


def _lines_in_memory(code: types.CodeType) -> dict[int, str]:
    """Its own lines, if it is from a notebook's cell. The rest of the cell stays here."""
    entry: Any = linecache.cache.get(code.co_filename, ())
    lines = entry[2] if len(entry) == 4 and entry[1] is None else []
    last = max([line or 0 for *_, line in code.co_lines()], default=0) if lines else 0
    return dict(list(enumerate(lines))[code.co_firstlineno - 1 : last])


def _code(make: Any, arguments: tuple[Any, ...], file: str, lines: dict[int, str]) -> Any:
    if lines:
        entry: Any = linecache.cache.get(file, ())
        known = {**dict(enumerate(entry[2] if len(entry) == 4 else ())), **lines}
        linecache.cache[file] = 0, None, [known.get(n, "\n") for n in range(max(known) + 1)], file
    return make(*arguments).replace(co_filename=file)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def mapped_file_of(array: Array) -> np.memmap[Any, Any] | None:
    """The memmap that it is a view of, if a worker can map the same file."""
    owner: Any = array
    # Between a view from `as_strided` and its array there is a helper object, with a `base` too.
    while hasattr(owner.base, "__array_interface__") and hasattr(owner.base, "base"):
        owner = owner.base
    is_mapped = (
        isinstance(owner, np.memmap)
        and isinstance(owner.base, mmap.mmap)
        and type(array) in (np.ndarray, np.memmap)
        and owner.mode != "c"  # Its changes are not in the file.
        and os.path.isfile(owner.filename or "")
    )
    return owner if is_mapped and array.size else None


def overlapping(array: Array) -> tuple[Array, int] | None:
    """The bytes that a view lies in, and its offset in them, if they are fewer than its own.

    That is so for the windows of a series, and for a broadcast array.
    """
    if type(array) not in (np.ndarray, np.memmap) or array.dtype.hasobject or not array.size:
        return None
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    if (nbytes := sum(map(abs, reaches)) + array.itemsize) >= array.nbytes:
        return None
    lowest = array[tuple(slice(-1, None) if each < 0 else slice(1) for each in reaches)]
    first_byte = np.asarray(lowest).reshape(1).view(np.uint8)
    memory = np.lib.stride_tricks.as_strided(first_byte, (nbytes,), (1,), writeable=False)
    return memory, -sum(each for each in reaches if each < 0)


def _reduce_array(array: Array) -> Any:
    if (owner := mapped_file_of(array)) is not None:
        offset = owner.offset + array.ctypes.data - owner.ctypes.data
        return _mapped, (str(owner.filename), array.shape, array.dtype, offset, array.strides)
    if (overlap := overlapping(array)) is not None:
        return np.ndarray, (array.shape, array.dtype, *overlap, array.strides)
    # NumPy puts only plain, contiguous arrays outside the pickle.
    is_shareable = type(array) is np.ndarray and (
        array.flags.c_contiguous or array.flags.f_contiguous
    )
    if type(array) in (np.ndarray, np.memmap) and not is_shareable and not array.dtype.hasobject:
        return np.asarray, (np.array(array, order="C"),)
    return NotImplemented


def _mapped(path: str, shape: Any, dtype: Any, offset: int, strides: Any) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


def reduce_hdf5(value: Any) -> Any:
    if not value.id.valid:
        raise ValueError("an HDF5 file is closed. Keep it open for as long as you load from it.")
    file = value.file
    path = os.path.abspath(file.filename)
    is_on_disk = file.driver in ("sec2", "stdio", "windows") or (file.driver, file.mode) == (
        "core",
        "r",
    )
    if file.driver == "sec2":  # A relative name may date from another working directory.
        handle = file.id.get_vfd_handle()
        path = link if os.path.isfile(link := os.path.realpath(f"/proc/self/fd/{handle}")) else path
        is_on_disk = os.path.isfile(path) and os.path.samestat(os.stat(path), os.fstat(handle))
    if not is_on_disk or not os.path.isfile(path) or value.name is None:
        raise ValueError(
            f"workers open HDF5 data by its path, and none leads to {value!r}: it is in memory, "
            "or was deleted or replaced. Open a file by its name, or pass an array: dataset[:]."
        )
    if file.mode != "r":
        file.flush()
    _, slots, nbytes, eviction = file.id.get_access_plist().get_cache()
    options = {"swmr": file.swmr_mode, "rdcc_nslots": slots, "rdcc_nbytes": nbytes}
    name = None if type(value) is type(file) else value.name
    return _hdf5, (path, name, {**options, "rdcc_w0": eviction}, "hdf5plugin" in sys.modules)


def _hdf5(path: str, name: str | None, options: dict[str, Any], has_filters: bool) -> Any:
    if has_filters:
        __import__("hdf5plugin")
    h5py = __import__("h5py")
    # The usual locking comes first: `load` may open the file too, and HDF5 allows only one kind.
    # It fails if the parent has the file open for writing.
    for locking in (None, False):
        try:
            file = h5py.File(path, "r", locking=locking, **options)
        except OSError as error:
            reason = error
        else:
            return file if name is None else file[name]
    raise OSError(
        f"A worker can't open {path}: {reason}\nIf it is open for writing, close it and open it "
        "with the mode 'r', or set its swmr_mode = True."
    )


def _reduce_torch(value: Any, torch: Any) -> Any:
    if value is torch_generator():
        return _torch_generator, ()
    if type(value) is getattr(torch, "Tensor", None):
        try:
            return _tensor, (value.numpy(),)
        except (TypeError, RuntimeError):  # On a GPU, with a gradient, or of a dtype NumPy lacks.
            return None
    return None


def _torch_generator() -> Any:
    return __import__("torch").default_generator


def _tensor(array: Array) -> Any:
    return __import__("torch").from_numpy(array)
