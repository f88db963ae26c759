"""Records in an HDF5 file, which appears only when whole and replaces only its own kind."""

from __future__ import annotations

import contextlib
import glob
import json
import logging
import os
import socket
import uuid
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np

from tfmpload import system
from tfmpload.errors import Error
from tfmpload.preloading.fingerprint import Fingerprint
from tfmpload.preloading.records import Record
from tfmpload.preloading.source import Preloaded, pour
from tfmpload.sources.inputs import stamp

logger = logging.getLogger("tfmpload")

FORMAT = 2
_MARK = b"Written by tfmpload.preload\n"  # In the user block, so that a damaged file has it too.
_USER_BLOCK = 512
_CHUNK_BYTES = 1 << 20


class _Stale(Exception):
    """The text goes on from the file's name."""


class Wanted(NamedTuple):
    """What a file has to be in order to be used."""

    identity: Fingerprint
    released_fingerprint: Callable[[], str]  # For a file of format 1.
    outdated_item: Callable[[Preloaded], int | None]  # It loads a few again.


def reused(path: Path, wanted: Wanted) -> Preloaded | None:
    """None if the file has to be built. Raises a ValueError for one that isn't ours to replace."""
    try:
        return _read(path, wanted)
    except _Stale as reason:
        logger.warning("%s %s, and is being rebuilt.", path, reason)
        return None


def built(
    path: Path, wanted: Wanted, records: Iterable[Record], stamps: dict[str, int]
) -> Preloaded:
    """`stamps` has those of all input files, once the last record has been taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stale = stamp(str(path))
    # Only this host's drafts are ever swept up: another's lock may not show here.
    prefix = f".{path.name[:40]}.{socket.gethostname()}."
    _sweep(path.parent.glob(f"{glob.escape(prefix)}*.tfmpload-draft"))
    draft = path.with_name(f"{prefix}{uuid.uuid4().hex[:12]}.tfmpload-draft")
    try:
        with open(system.open_file(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL), "r+b") as file:
            with contextlib.suppress(OSError):  # Without locks, nothing is swept up either.
                system.lock(file.fileno(), keeps_readers_out=False)
            checksum = _write(file, wanted.identity.digest, records, stamps)
            theirs = _publish(draft, path, wanted, stale)
    finally:
        with contextlib.suppress(OSError):  # On Windows, a reader may have it open by now.
            draft.unlink()
    with contextlib.suppress(_Stale):
        if (result := theirs or _read(path, wanted, checksum)) is not None:
            return result
    raise _replaced(path)


class _Data:
    """The `records` dataset. It travels as a path, and each process opens the file once."""

    def __init__(self, path: Path, identity: Any, dataset: Any = None) -> None:
        self._path, self._identity, self._dataset = path, identity, dataset

    def __getitem__(self, span: slice) -> Any:
        if self._dataset is None:
            file = _open(self._path)
            if _identity(file) != self._identity:
                raise _replaced(self._path)
            self._dataset = file["records"]
        return self._dataset[span]

    def __reduce__(self) -> Any:
        return _Data, (self._path, self._identity)


def _open(path: Path) -> Any:
    """It never changes, so it needs no lock. But HDF5 refuses a file that is open in both ways."""
    try:
        return h5py.File(path, "r", rdcc_nbytes=0)  # A cache would read a chunk for each record.
    except OSError:
        return h5py.File(path, "r", rdcc_nbytes=0, locking=False)


def _identity(file: Any) -> tuple[Any, Any]:
    return file.attrs.get("fingerprint"), file.attrs.get("crc32")


def _read(path: Path, wanted: Wanted, own_checksum: int | None = None) -> Preloaded | None:
    """None if there is no file. One that this process has just written needs no further check."""
    if not path.exists():
        return None
    if not _is_ours(path):
        raise ValueError(
            f"{path} exists and was not written by preload, so it is left alone. "
            "Pass another path, or remove it yourself."
        )
    with contextlib.ExitStack() as unless_used:
        try:
            file = unless_used.enter_context(_open(path))
            is_own = _identity(file) == (wanted.identity.digest, own_checksum)
            if not is_own:
                _check_origin(file, path, wanted)
            data = _Data(path, _identity(file), file["records"])
            result = Preloaded(data, file["bounds"][:], json.loads(file.attrs["named_tuples"]))
        except (OSError, KeyError, ValueError) as error:
            raise _Stale(f"can't be read ({error})") from error
        if not is_own and (index := wanted.outdated_item(result)) is not None:
            raise _Stale(f"holds something else for item {index} than load gives now")
        unless_used.pop_all()
    return result


def _check_origin(file: Any, path: Path, wanted: Wanted) -> None:
    """Raises `_Stale` unless the source, the code and the input files are as they were."""
    if (number := file.attrs["format"]) not in (1, FORMAT):
        raise _Stale(f"has format {number} and not {FORMAT}")
    fingerprint = wanted.released_fingerprint() if number == 1 else wanted.identity.digest
    if file.attrs["fingerprint"] != fingerprint:
        raise _Stale("was made from another source or another load")
    if number == 1:
        changed = wanted.identity.file_newer_than(path)
    else:
        stamps = json.loads(file["inputs"][:].tobytes())
        changed = next((name for name, was in stamps.items() if stamp(name) != was), None)
    if changed is not None:
        raise _Stale(f"was made before {changed} changed")


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MARK)) == _MARK


def _write(
    file: IO[bytes], fingerprint: str, records: Iterable[Record], stamps: dict[str, int]
) -> int:
    """Returns the checksum of the records."""
    with h5py.File(file, "w", userblock_size=_USER_BLOCK) as hdf5:
        hdf5.flush()
        file.flush()  # From here on it is not empty, so `_sweep` may judge it by its lock.
        appender = _Appender(hdf5)
        hdf5["bounds"], named_tuples = pour(records, appender.write)
        appender.flush()
        hdf5["inputs"] = np.frombuffer(json.dumps(stamps).encode(), np.uint8)
        hdf5.attrs.update(
            format=FORMAT,
            fingerprint=fingerprint,
            crc32=appender.crc32,
            named_tuples=json.dumps(named_tuples),
        )
    file.seek(0)
    file.write(_MARK)
    file.flush()
    os.fsync(file.fileno())
    return appender.crc32


class _Appender:
    """Gathers small records, because each write to a dataset has a high price."""

    def __init__(self, hdf5: Any) -> None:
        self.crc32 = 0
        self._hdf5 = hdf5
        self._dataset: Any = None
        self._unwritten = bytearray()

    def write(self, record: bytearray) -> None:
        if len(self._unwritten) >= _CHUNK_BYTES:
            self.flush()
        self._unwritten += record

    def flush(self) -> None:
        block, self._unwritten = np.frombuffer(self._unwritten, np.uint8), bytearray()
        if self._dataset is None:
            chunks = (min(len(block), _CHUNK_BYTES),)
            self._dataset = self._hdf5.create_dataset(
                "records", (0,), np.uint8, maxshape=(None,), chunks=chunks
            )
        start = len(self._dataset)
        self._dataset.resize((start + len(block),))
        self._dataset[start:] = block
        self.crc32 = zlib.crc32(block.data, self.crc32)


def _publish(draft: Path, path: Path, wanted: Wanted, stale: int) -> Preloaded | None:
    """Returns the file of another process, if that was faster: it may be using it already.

    `stale` is the stamp of the file that was there before the build.
    """
    try:
        os.link(draft, path)  # Unlike a rename, it can't overwrite what has appeared meanwhile.
    except OSError:  # Something is there, or the file system has no links.
        with contextlib.suppress(_Stale):
            is_known = stale and stamp(str(path)) == stale and _is_ours(path)
            if not is_known and (theirs := _read(path, wanted)) is not None:
                return theirs
        try:
            draft.replace(path)
        except PermissionError as error:
            raise Error(
                f"{path} can't be replaced: {error.strerror}. On Windows it may be open in an "
                "earlier result of preload. Drop that one, or pass another path."
            ) from error
    return None


def _sweep(drafts: Iterable[Path]) -> None:
    """Removes what killed processes have left. An empty draft may be about to get its lock."""
    for draft in drafts:
        with contextlib.suppress(OSError), open(system.open_file(draft, os.O_RDWR), "r+b") as file:
            if draft.stat().st_size:
                system.lock(file.fileno(), keeps_readers_out=True)
                draft.unlink()


def _replaced(path: Path) -> Error:
    return Error(
        f"{path} has been replaced by a file with other samples. "
        "Give each pair of source and load a path of its own."
    )
