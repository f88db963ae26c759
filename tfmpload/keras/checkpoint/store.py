"""A folder of numbered checkpoint files, each written whole or not at all."""

from __future__ import annotations

import io
import json
import os
import re
import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tfmpload.errors import StatusError

FORMAT = 1

State = dict[str, Any]  # What JSON holds, and arrays.

_NAME = re.compile(r"checkpoint-(\d+)\.npz")
_INDEX = "state.json"
_ARRAY = "__array__"


class Store:
    def __init__(self, directory: Path, keep: int) -> None:
        self.directory = directory
        self._keep = keep
        self._damaged: set[Path] = set()

    def prepare(self) -> None:
        """Fails now, and not hours later, if nothing can be written here."""
        self.directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.directory).close()

    def newest(self) -> tuple[Path, State] | None:
        """The newest file that is whole; None if there is no file at all."""
        self._damaged = set()
        for _, path in reversed(self._numbered()):
            with path.open("rb") as file:
                try:
                    return path, _read(file)
                except (StatusError, MemoryError):
                    raise
                except Exception as error:  # zipfile has a different one for each kind of damage.
                    self._damaged.add(path)
                    warnings.warn(f"Passing over the damaged {path}: {error!r}", stacklevel=2)
        if self._damaged:
            raise StatusError(
                f"Every checkpoint in {self.directory} is damaged. Put back a whole one, or "
                "remove them to train from the start."
            )
        return None

    def save(self, state: State) -> Path:
        earlier = self._numbered()
        path = self.directory / f"checkpoint-{earlier[-1][0] + 1 if earlier else 1:08}.npz"
        partial = self.directory / "checkpoint.partial"
        try:
            with partial.open("wb") as file:
                _write(file, state)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        _sync(self.directory)  # Or a power cut might keep the deletions and lose the new name.
        whole = [each for _, each in earlier if each not in self._damaged]
        kept = [*whole, path][-self._keep :]
        for _, each in earlier:
            if each not in kept:
                each.unlink(missing_ok=True)
        return path

    def _numbered(self) -> list[tuple[int, Path]]:
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.directory)))
        return sorted((int(match[1]), self.directory / match[0]) for match in matches)


def _write(file: IO[bytes], state: State) -> None:
    arrays: list[NDArray[Any]] = []
    index = json.dumps(_flattened({"format": FORMAT, **state}, arrays))
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_INDEX, index)
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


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
            f"A checkpoint can't hold {value!r:.80}. It takes numbers, strings, None and arrays, "
            "in lists and in dicts with string keys."
        )
    reference: State = {_ARRAY: len(arrays)}
    if array.dtype.isbuiltin == 2:  # Such as bfloat16, for which .npy has no name.
        reference["dtype"], array = array.dtype.name, array.view(f"u{array.itemsize}")
    arrays.append(array)
    return reference


def _read(file: IO[bytes]) -> State:
    with zipfile.ZipFile(file) as archive:

        def with_arrays(value: State) -> Any:
            if _ARRAY not in value:
                return value
            # Only a member that is read to its end has its checksum verified.
            array = np.load(io.BytesIO(archive.read(f"{value[_ARRAY]}.npy")), allow_pickle=False)
            array = array.view(value.get("dtype", array.dtype))
            return array if array.ndim else array[()]

        index = archive.read(_INDEX)
        if (found := json.loads(index)["format"]) > FORMAT:
            raise StatusError(
                f"{file.name} has format {found}, and this tfmpload reads formats up to {FORMAT}. "
                "Upgrade tfmpload."
            )
        state: State = json.loads(index, object_hook=with_arrays)
    return state


def _sync(directory: Path) -> None:
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:  # Some network file systems can't sync a folder.
        return
