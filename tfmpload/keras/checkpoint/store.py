"""A folder of numbered checkpoint files, each written whole or not at all."""

from __future__ import annotations

import re
import warnings

from tfmpload.errors import Error, StatusError
from tfmpload.keras.checkpoint import archive
from tfmpload.keras.checkpoint.archive import Encoded, State
from tfmpload.keras.checkpoint.folders import Folder

_NAME = re.compile(r"checkpoint-(\d+)\.npz")


class InUse(Error):
    def __init__(self, folder: Folder, sign: str) -> None:
        super().__init__(
            f"Another job uses {folder}: {sign}. Give each run a directory of its own."
        )


class Store:
    """One thread at a time uses it."""

    def __init__(self, folder: Folder, keep: int) -> None:
        self.folder = folder
        self._keep = keep
        self._damaged: set[str] = set()
        self._highest: int | None = None  # The highest number that this run has seen or used.

    def newest(self) -> tuple[str, State] | None:
        """The newest file that is whole, by its name; None if there is no file at all."""
        self._damaged, numbered = set(), self._numbered()
        self._highest = numbered[-1][0] if numbered else 0
        for _, name in reversed(numbered):
            with self.folder.open(name) as file:
                try:
                    return name, archive.read(file, f"{self.folder}/{name}")
                except (StatusError, MemoryError):
                    raise
                except Exception as error:  # zipfile has a different one for each kind of damage.
                    self._damaged.add(name)
                    text = f"Passing over the damaged {self.folder}/{name}: {error!r}"
                    warnings.warn(text, stacklevel=2)
        if self._damaged:
            raise StatusError(
                f"Every checkpoint in {self.folder} is damaged. Put back a whole one, or "
                "remove them to train from the start."
            )
        return None

    def save(self, encoded: Encoded) -> str:
        """Raises `InUse` on a new file that this run hasn't written: there may be no lock."""
        earlier = self._numbered()
        highest = earlier[-1][0] if earlier else 0
        if self._highest is not None and highest > self._highest:
            raise InUse(self.folder, f"it has written {earlier[-1][1]}")
        name = f"checkpoint-{highest + 1:08}.npz"
        self._highest = highest + 1  # An upload may arrive though its answer is lost.
        self.folder.write(name, lambda file: archive.write(file, encoded))
        whole = [each for _, each in earlier if each not in self._damaged]
        kept = [*whole, name][-self._keep :]
        for _, each in earlier:
            if each not in kept:
                try:
                    self.folder.remove(each)
                except OSError as error:
                    warnings.warn(f"Could not remove {self.folder}/{each}: {error}", stacklevel=2)
        return name

    def _numbered(self) -> list[tuple[int, str]]:
        matches = filter(None, map(_NAME.fullmatch, self.folder.names()))
        return sorted((int(match[1]), match[0]) for match in matches)
