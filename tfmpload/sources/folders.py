"""`class_folders`: the files and labels of a folder with one subfolder for each class."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from tfmpload.errors import shown

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "icon\r"}


def class_folders(
    root: str | os.PathLike[str], *, extensions: str | Iterable[str] | None = None
) -> tuple[list[str], NDArray[np.int32], list[str]]:
    """Returns `(paths, labels, class_names)`, ordered and numbered as Keras does it.

    Hidden files and folders are passed over, and so are `Thumbs.db`, `desktop.ini` and `__MACOSX`.

    Args:
        root: A folder with one subfolder for each class. Those may have subfolders in turn.
        extensions: Take only the files that end in one of these, in any case: `(".jpg", ".png")`.
    """
    folder = os.path.expanduser(os.fsdecode(root))
    if not os.path.isdir(folder):
        if ":/" in folder[2:]:
            raise ValueError(f"class_folders takes a local folder, not {shown(folder)}.")
        fault = "is not a folder" if os.path.exists(folder) else "doesn't exist"
        raise ValueError(
            f"{os.path.abspath(folder)} {fault}. Pass a folder with one subfolder for each class."
        )
    class_names = [
        name for name in _visible(os.listdir(folder)) if os.path.isdir(os.path.join(folder, name))
    ]
    if not class_names:
        raise ValueError(
            f"{os.path.abspath(folder)} has no subfolders. Put the files of each class into a "
            "subfolder with its name, or pass the folder above."
        )
    wanted = [extensions or ""] if extensions is None or isinstance(extensions, str) else extensions
    endings = tuple(ending.lower() for ending in wanted)
    classes = [_files(os.path.join(folder, name), endings) for name in class_names]
    if empty := [name for name, files in zip(class_names, classes, strict=True) if not files]:
        kind = "" if extensions is None else f" that end in {' or '.join(endings)}"
        raise ValueError(
            f"There are no files{kind} for the class {', '.join(map(repr, empty))} in "
            f"{os.path.abspath(folder)}. Add some, or remove the class's folder."
        )
    labels = np.repeat(np.arange(len(classes), dtype=np.int32), list(map(len, classes)))
    return [path for files in classes for path in files], labels, class_names


def _files(folder: str, endings: tuple[str, ...]) -> list[str]:
    found: list[tuple[str, str]] = []
    for parent, folders, files in os.walk(folder, onerror=_raise):
        folders[:] = _visible(folders)
        found += [(parent, name) for name in _visible(files) if name.lower().endswith(endings)]
    found.sort(key=lambda parts: (parts[0].replace(os.sep, "/"), parts[1]))  # Alike on Windows.
    return [os.path.join(*parts) for parts in found]


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if name[0] != "." and name.lower() not in _LITTER)


def _raise(error: OSError) -> NoReturn:
    raise error  # os.walk would pass over a folder that it may not read.
