"""A folder of numbered checkpoint files: which to resume from, and which to remove."""

from __future__ import annotations

import contextlib
import re
import warnings

from tfmpload.adapters.keras.checkpoint import archive
from tfmpload.adapters.keras.checkpoint.archive import Encoded, FileKind, State
from tfmpload.adapters.keras.checkpoint.claim import InUse
from tfmpload.adapters.keras.checkpoint.finite import is_finite
from tfmpload.adapters.keras.checkpoint.folders import Folder
from tfmpload.errors import StatusError
from tfmpload.script.notices import logger

_NAME = re.compile(r"checkpoint-([0-9]+)\.npz")


class Store:
    """One thread at a time uses it. A file's name alone makes it neither whole nor ours."""

    def __init__(self, folder: Folder, keep: int) -> None:
        self.folder = folder
        self._keep = keep
        self._kinds: dict[str, FileKind] = {}
        self._known: set[str] | None = None  # The files that this run has found or written.

    def newest(self) -> tuple[str, State] | None:
        """The newest file that is whole and finite, by its name; None to train from the start."""
        names = self._names()
        self._kinds, self._known = {}, set(names)
        damaged, not_finite = list[str](), list[str]()
        for name in reversed(names):
            if (is_foreign := self._kind(name) is FileKind.FOREIGN) and not _is_our_name(name):
                continue
            with self.folder.open(name) as file:
                if is_foreign and archive.is_other_zip(file):
                    continue
                try:
                    state = archive.read(file, f"{self.folder}/{name}")
                except (StatusError, MemoryError):
                    raise
                except Exception as error:  # zipfile has a different one for each kind of damage.
                    damaged.append(name)
                    self._kinds[name] = FileKind.FOREIGN if is_foreign else FileKind.DAMAGED
                    text = f"Passing over the damaged {self.folder}/{name}: {error!r}"
                    warnings.warn(text, stacklevel=2)
                    continue
            if is_finite(state):
                self._kinds[name] = FileKind.FINITE
                self._tell_of(not_finite, f"Going back to {name}, the last finite checkpoint")
                return name, state
            self._kinds[name] = FileKind.NOT_FINITE
            not_finite.append(name)
        if (
            damaged == [_name(1)]
            and self._kinds[_name(1)] is FileKind.DAMAGED
            and self.folder.is_remote
        ):
            self._remove(_name(1))  # The run was killed in its first upload.
        elif damaged:
            raise StatusError(
                f"Every checkpoint in {self.folder} is damaged{' or not finite' * bool(not_finite)}"
                ". Put back a whole one, or remove them to train from the start."
            )
        self._tell_of(not_finite, "No checkpoint is finite, so training begins anew")
        return None

    def save(self, encoded: Encoded, kind: FileKind = FileKind.FINITE) -> str:
        """Raises `InUse` on a new checkpoint that this run hasn't written."""
        names = self._names()
        checkpoints = [each for each in names if self._kind(each) is not FileKind.FOREIGN]
        ours = list(filter(_is_our_name, checkpoints))
        if self._known is not None and (new := set(ours) - self._known):
            raise InUse(self.folder, f"it has written {max(new)}")
        number = _number(checkpoints[-1]) + 1 if checkpoints else 1
        while (name := _name(number)) in names:
            number += 1
        self._known, self._kinds[name] = {*names, name}, FileKind.DAMAGED
        try:
            self.folder.write(name, lambda file: archive.write(file, encoded, kind))
            if archive.kind_of(*self.folder.ends(name, archive.END_BYTES)) is not kind:
                raise OSError(f"Only a part of {name} has arrived")
        except BaseException:
            with contextlib.suppress(Exception):
                self.folder.remove(name)
            raise
        self._kinds[name] = kind
        kept = [each for each in (*ours, name) if self._kinds[each] is FileKind.FINITE][
            -self._keep :
        ]
        for each in ours:
            if each not in kept:
                self._remove(each)
        if kind is FileKind.NOT_FINITE and not (ours and self._kinds[ours[-1]] is kind):
            logger.warning(
                "The model is no longer finite. A resume will %s.",
                f"go back to {self.folder}/{kept[-1]}, which stays" if kept else "begin anew",
            )
        return name

    def _tell_of(self, not_finite: list[str], outcome: str) -> None:
        if not_finite:
            text = "The model in %s/%s holds NaN or infinity. %s."
            logger.warning(text, self.folder, not_finite[0], outcome)

    def _names(self) -> list[str]:
        return sorted(filter(_NAME.fullmatch, self.folder.names()), key=lambda n: (_number(n), n))

    def _kind(self, name: str) -> FileKind:
        if name not in self._kinds:
            try:
                head, tail = self.folder.ends(name, archive.END_BYTES)
            except (FileNotFoundError, PermissionError):
                if _is_our_name(name):
                    raise
                return FileKind.FOREIGN
            # Too short to tell, as while the user is writing it.
            is_unknown = len(head) < archive.END_BYTES and not _is_our_name(name)
            self._kinds[name] = FileKind.FOREIGN if is_unknown else archive.kind_of(head, tail)
        return self._kinds[name]

    def _remove(self, name: str) -> None:
        try:
            self.folder.remove(name)
        except OSError as error:
            warnings.warn(f"Could not remove {self.folder}/{name}: {error}", stacklevel=2)


def _name(number: int) -> str:
    return f"checkpoint-{number:08}.npz"


def _number(name: str) -> int:
    return int(name.removeprefix("checkpoint-").removesuffix(".npz"))


def _is_our_name(name: str) -> bool:
    """A checkpoint under another name is the user's copy. It is read, but never removed."""
    return name == _name(_number(name))
