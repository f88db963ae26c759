"""A checkpoint as one zip file. docs/formats.md describes the format."""

from __future__ import annotations

import enum
import functools
import io
import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfmpload.errors import StatusError, shown

FORMAT = 3
END_BYTES = 64  # So much of each end of a file is enough for `kind_of`.

State = dict[str, Any]  # What JSON holds, and arrays.

_INDEX = "state.json"
_ARRAY = "__array__"
_ZIP, _NAME_AT, _OPENING = b"PK\3\4", 30, _INDEX.encode() + b'{"format": '


class FileKind(enum.Enum):
    """The value of a whole file's kind is its zip comment, which is written last."""

    FINITE = b"tfmpload: whole"
    NOT_FINITE = b"tfmpload: whole, but not finite"
    DAMAGED = b"damaged"
    FOREIGN = b"foreign"  # Nothing shows that tfmpload has written it.


def kind_of(head: bytes, tail: bytes) -> FileKind:
    """As far as the two ends of a file tell. It may have broken off after any byte."""
    index = head[_NAME_AT:]
    if not _ZIP.startswith(head[: len(_ZIP)]) or not _OPENING.startswith(index[: len(_OPENING)]):
        return FileKind.FOREIGN
    if tail.endswith(FileKind.NOT_FINITE.value):
        return FileKind.NOT_FINITE
    has_no_comment = index[len(_OPENING) :].startswith((b"1,", b"2,"))
    return (
        FileKind.FINITE
        if has_no_comment or tail.endswith(FileKind.FINITE.value)
        else FileKind.DAMAGED
    )


def is_other_zip(file: IO[bytes]) -> bool:
    """Whether it is whole, and no checkpoint, as a file of `np.savez`."""
    try:
        with zipfile.ZipFile(file) as archive:
            return _INDEX not in archive.namelist() and archive.testzip() is None
    except Exception:
        return False


class Encoded(NamedTuple):
    """It shares only its arrays with the state, so any thread may write it."""

    index_text: str
    arrays: list[NDArray[Any]]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


def encode(state: State) -> Encoded:
    arrays: list[NDArray[Any]] = []
    return Encoded(json.dumps(_flattened({"format": FORMAT, **state}, arrays)), arrays)


def joined_index(texts: Sequence[str], renumbering: list[list[int]]) -> str:
    """Of several processes: the first one's, with what differs for each further one."""

    def renumbered(numbers: list[int], value: State) -> State:
        return value | {_ARRAY: numbers[value[_ARRAY]]} if _ARRAY in value else value

    first, *others = [
        json.loads(text, object_hook=functools.partial(renumbered, numbers))
        for text, numbers in zip(texts, renumbering, strict=True)
    ]
    changes = [{key: own for key, own in each.items() if own != first.get(key)} for each in others]
    return json.dumps(first | {"other_processes": changes})


def write(file: IO[bytes], encoded: Encoded, kind: FileKind) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_INDEX, encoded.index_text)
        for number, array in enumerate(encoded.arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        archive.comment = kind.value


def _flattened(value: Any, arrays: list[NDArray[Any]]) -> Any:
    """Moves the arrays out, and leaves their numbers."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _flattened(item, arrays) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_flattened(item, arrays) for item in value]
    if value is None or isinstance(value, (str, int, float)):
        return value
    if not hasattr(value, "__array__") or (array := np.asarray(value)).dtype.hasobject:
        raise TypeError(
            f"A checkpoint can't hold {shown(value)}. It takes numbers, strings, None and arrays, "
            "in lists and in dicts with string keys."
        )
    reference: State = {_ARRAY: len(arrays)}
    if array.dtype.isbuiltin == 2:  # Such as bfloat16, for which .npy has no name.
        reference["dtype"], array = array.dtype.name, array.view(f"u{array.itemsize}")
    arrays.append(array)
    return reference


def read(file: IO[bytes], name: str) -> State:
    """Takes little more memory than the file's size, whatever sizes that declares."""
    size = file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if any(each.compress_type or each.compress_size != each.file_size for each in members):
            raise ValueError("A member is compressed, or has two sizes.")
        if sum(each.file_size for each in members) > size:
            raise ValueError(f"It declares more than its {size} bytes.")
        # Only a member that is read to its end has its checksum verified.
        array_of = functools.cache(lambda number: _array(archive.read(f"{number}.npy")))

        def with_arrays(value: State) -> Any:
            if _ARRAY not in value:
                return value
            array = array_of(value[_ARRAY])
            array = array.view(value.get("dtype", array.dtype))
            return array if array.ndim else array[()]

        index = archive.read(_INDEX)
        if (found := json.loads(index)["format"]) > FORMAT:
            raise StatusError(
                f"{name} has format {found}, and this tfmpload reads formats up to {FORMAT}. "
                "Upgrade tfmpload."
            )
        return json.loads(index, object_hook=with_arrays)  # type: ignore[no-any-return]


def _array(data: bytes) -> NDArray[Any]:
    npy, formats = io.BytesIO(data), np.lib.format
    is_first_version = formats.read_magic(npy) == (1, 0)
    header = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
    shape, _, dtype = header(npy)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize != len(data) - npy.tell():
        raise ValueError(f"An array of {len(data)} bytes declares the shape {shape}.")
    return np.load(io.BytesIO(data), allow_pickle=False)  # type: ignore[no-any-return]
