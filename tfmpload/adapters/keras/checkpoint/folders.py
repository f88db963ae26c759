"""Where checkpoints lie: in a folder on a disk, or behind a URL."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, Protocol
from urllib.parse import unquote

from tfmpload import system
from tfmpload.errors import without_secrets
from tfmpload.executor import forks

Writer = Callable[[IO[bytes]], object]

_PARTIAL = "checkpoint.partial"
_COPIED_AT_ONCE = 16 << 20
_PASSWORD = re.compile(r"://[^/:@]*:([^/]*)@")


class Folder(Protocol):
    """Its `str` names it to the user."""

    is_remote: bool

    def prepare(self) -> None:
        """Makes it. Fails now, and not hours later, if nothing can be written here."""

    def lock(self) -> bool:
        """False if another holds the lock. Raises OSError where there are no locks."""

    def unlock(self) -> None: ...

    def names(self) -> list[str]:
        """Of its files."""

    def ends(self, name: str, count: int) -> tuple[bytes, bytes]:
        """So many of a file's first bytes, and of its last."""

    def open(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """As a local file, so that a fault of the network can't look like damage."""

    def write(self, name: str, writer: Writer) -> None:
        """For a checkpoint. If it raises, a part of the file may be left."""

    def put(self, name: str, data: bytes) -> None:
        """For a small file, also during a `write`."""

    def remove(self, name: str) -> None: ...


def folder_at(directory: Any) -> Folder:
    if not isinstance(directory, (str, os.PathLike)):
        shown = without_secrets(repr(directory))
        raise TypeError(f"directory must be a path or a URL, not {shown:.80}.")
    if "://" in str(directory):
        return Remote(str(directory))
    if re.match(r"[a-z][a-z0-9]+:/", str(directory)):
        raise ValueError(
            f"directory is {without_secrets(str(directory))}, a URL that has lost a slash. "
            "Pass it as a str, not a Path."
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
            if isinstance(error, BlockingIOError):
                return False
            raise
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
        return [entry.name for entry in os.scandir(self._path) if entry.is_file()]

    def ends(self, name: str, count: int) -> tuple[bytes, bytes]:
        with self.open(name) as file:
            head = file.read(count)
            file.seek(max(file.seek(0, os.SEEK_END) - count, 0))
            return head, file.read(count)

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

    def put(self, name: str, data: bytes) -> None:
        (self._path / name).write_bytes(data)

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)


class Remote:
    """Asks a store only to write, list, read and delete. A file may show before it is whole."""

    is_remote = True

    def __init__(self, url: str) -> None:
        if find_spec("fsspec") is None:
            raise ModuleNotFoundError(
                'A URL as directory needs fsspec. Install the extra, pip install ".[cloud]" in the '
                "clone, and the store's own package, such as s3fs or gcsfs.",
                name="fsspec",
            )
        import fsspec

        found = [*_PASSWORD.findall(url), url.partition("?")[2]]
        self._secrets = [form for each in found if each for form in (each, unquote(each))]
        self._shown = self._hidden(url).rstrip("/")
        with self._without_secrets():
            self._system, path = fsspec.core.url_to_fs(url)
        self._path = path.rstrip("/")

    def __str__(self) -> str:
        return self._shown

    def prepare(self) -> None:
        pass  # The claim is the first thing to be written.

    def lock(self) -> bool:
        raise OSError("A store has no locks.")

    def unlock(self) -> None:
        pass

    def names(self) -> list[str]:
        with self._without_secrets():
            self._system.invalidate_cache()  # fsspec would repeat an earlier listing.
            try:
                entries = self._system.ls(self._path, detail=True)
            except FileNotFoundError:  # A prefix exists only while an object has it.
                return []
        return [each["name"].rpartition("/")[2] for each in entries if each["type"] != "directory"]

    def ends(self, name: str, count: int) -> tuple[bytes, bytes]:
        path = f"{self._path}/{name}"
        with self._without_secrets():
            self._system.invalidate_cache()
            if (size := self._system.size(path)) <= count:
                return (whole := self._system.cat_file(path)), whole
            with self._system.open(path, "rb", block_size=count) as file:
                head = file.read(count)
                file.seek(size - count)
                return head, file.read(count)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as local:
            with self._without_secrets(), self._system.open(f"{self._path}/{name}", "rb") as remote:
                shutil.copyfileobj(remote, local, _COPIED_AT_ONCE)
                if local.tell() != (size := self._system.size(f"{self._path}/{name}")):
                    raise OSError(f"Only {local.tell()} of the {size} bytes of {name} have come.")
            yield local

    def write(self, name: str, writer: Writer) -> None:
        with self._without_secrets(), self._system.open(f"{self._path}/{name}", "wb") as file:
            writer(file)

    def put(self, name: str, data: bytes) -> None:
        with self._without_secrets():
            try:
                self._system.pipe_file(f"{self._path}/{name}", data)
            except FileNotFoundError:  # This store has folders, or the bucket is missing.
                # `makedirs` would create a bucket whose name was mistyped.
                if (bucket := self._path.partition("/")[0]) and not self._system.exists(bucket):
                    raise FileNotFoundError(f"{self} is in {bucket}, which is missing.") from None
                self._system.makedirs(self._path, exist_ok=True)
                self._system.pipe_file(f"{self._path}/{name}", data)

    def remove(self, name: str) -> None:
        with self._without_secrets(), contextlib.suppress(FileNotFoundError):
            self._system.rm_file(f"{self._path}/{name}")

    def _hidden(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return without_secrets(text)

    @contextlib.contextmanager
    def _without_secrets(self) -> Iterator[None]:
        """A store's library may quote the URL, or a part of it, in its errors."""
        try:
            yield
        except Exception as error:
            if self._hidden(told := "".join(traceback.format_exception(error))) == told:
                raise
            kinds = (FileNotFoundError, PermissionError, ConnectionError, ImportError, ValueError)
            kind = next((each for each in kinds if isinstance(error, each)), OSError)
            raise kind(self._hidden(f"{type(error).__name__}: {error}")) from None
