"""Where checkpoints lie: in a folder on a disk, or behind a URL."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, Protocol

from tfmpload import system
from tfmpload.executor import forks

Writer = Callable[[IO[bytes]], object]

_PARTIAL = "checkpoint.partial"
_COPIED_AT_ONCE = 16 << 20


class Folder(Protocol):
    """Its `str` names it to the user."""

    is_remote: bool

    def prepare(self) -> None:
        """Makes it. Fails now, and not hours later, if nothing can be written here."""

    def lock(self) -> bool:
        """False if another holds the lock. Where there are no locks, always true."""

    def unlock(self) -> None: ...

    def names(self) -> list[str]: ...

    def open(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """As a local file, so that a fault of the network can't look like damage."""

    def write(self, name: str, writer: Writer) -> None:
        """The name appears only once the file is whole."""

    def remove(self, name: str) -> None: ...


def folder_at(directory: Any) -> Folder:
    if not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"directory must be a path or a URL, not {directory!r:.80}.")
    if "://" in str(directory):
        return Remote(str(directory))
    if re.match(r"[a-z][a-z0-9]+:/", str(directory)):
        raise ValueError(
            f"directory is {directory}, a URL that has lost a slash. Pass it as a str, not a Path."
        )
    return Local(Path(directory).expanduser().absolute())


class Local:
    is_remote = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self._locked: int | None = None

    def __str__(self) -> str:
        return str(self._path)

    def prepare(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self._path).close()

    def lock(self) -> bool:
        """The kernel ends the lock with the process."""
        forks.watch()
        try:
            with forks.lock:
                self._locked = system.folder_lock(self._path)
                forks.inheritances.add(self)
            system.lock(self._locked, keeps_readers_out=True)
        except OSError as error:
            self.unlock()
            return not isinstance(error, BlockingIOError)
        return True

    def unlock(self) -> None:
        with forks.lock:
            forks.inheritances.discard(self)
            self.disown()

    def disown(self) -> None:
        if (descriptor := self._locked) is not None:
            self._locked = None
            os.close(descriptor)

    def names(self) -> list[str]:
        return os.listdir(self._path)

    def open(self, name: str) -> IO[bytes]:
        return (self._path / name).open("rb")

    def write(self, name: str, writer: Writer) -> None:
        partial = self._path / _PARTIAL
        try:
            with partial.open("wb") as file:
                writer(file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._path / name)
        finally:
            partial.unlink(missing_ok=True)
        # Or a power cut might keep later deletions and lose the new name.
        with contextlib.suppress(OSError):  # Windows and some file systems can't sync a folder.
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)


class Remote:
    """An object store has no folders, no locks, and no rename but by a copy.

    But it shows an upload only once that has been committed.
    """

    is_remote = True

    def __init__(self, url: str) -> None:
        if find_spec("fsspec") is None:
            raise ModuleNotFoundError(
                'A URL as directory needs fsspec. Install the extra, pip install ".[cloud]" in the '
                "clone, and the store's own package, such as s3fs or gcsfs.",
                name="fsspec",
            )
        import fsspec

        self._shown = re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url).rstrip("/")  # Not its password.
        self._system, path = fsspec.core.url_to_fs(url)
        self._path = path.rstrip("/")

    def __str__(self) -> str:
        return self._shown

    def prepare(self) -> None:
        # `makedirs` would create a bucket whose name was mistyped.
        if (bucket := self._path.partition("/")[0]) and not self._system.exists(bucket):
            raise FileNotFoundError(f"{self} is in {bucket}, which is missing or not yours to see.")
        self._system.makedirs(self._path, exist_ok=True)
        self.write(_PARTIAL, lambda file: file.write(b"\n"))
        with contextlib.suppress(OSError):  # It may be allowed to add files, but not to remove any.
            self.remove(_PARTIAL)

    def lock(self) -> bool:
        return True

    def unlock(self) -> None:
        pass

    def names(self) -> list[str]:
        self._system.invalidate_cache()  # fsspec would repeat an earlier listing.
        try:
            paths = self._system.ls(self._path, detail=False)
        except FileNotFoundError:  # A prefix exists only while an object has it.
            return []
        return [path.rpartition("/")[2] for path in paths]

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as local:
            with self._system.open(f"{self._path}/{name}", "rb") as remote:
                shutil.copyfileobj(remote, local, _COPIED_AT_ONCE)
                if local.tell() != (size := self._system.size(f"{self._path}/{name}")):
                    raise OSError(f"Only {local.tell()} of the {size} bytes of {name} have come.")
            yield local

    def write(self, name: str, writer: Writer) -> None:
        # By default, closing commits the file, also after an exception.
        file = self._system.open(f"{self._path}/{name}", "wb", autocommit=False)
        try:
            with file:
                writer(file)
            file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            raise

    def remove(self, name: str) -> None:
        self._system.rm_file(f"{self._path}/{name}")
