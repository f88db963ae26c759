"""Tells the user's own code from installed libraries, and finds its files without an import."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_LIBRARIES = tuple(
    os.path.join(os.path.realpath(str(folder)), "")
    for folder in (
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
        Path(__file__).parents[1],
    )
)


Test = Callable[[str], bool]


def is_library(file: str) -> bool:
    """Whether it lies in one of Python's own folders for libraries."""
    return file.startswith(("<frozen", *_LIBRARIES)) or _leads_to_library(file)


@functools.lru_cache(maxsize=1024)
def _leads_to_library(file: str) -> bool:
    path = os.path.realpath(file)
    return path.startswith(_LIBRARIES) or "site-packages" in path.split(os.sep)


def is_installed(file: str) -> bool:
    """Also true of what `pip install --target` has put into any other folder."""
    return is_library(file) or _is_recorded(os.path.abspath(file))


@functools.lru_cache(maxsize=4096)
def _is_recorded(path: str) -> bool:
    folder, name = os.path.split(path)
    return bool(name) and (name in _installed_in(folder) or _is_recorded(folder))


@functools.cache
def _installed_in(folder: str) -> set[str]:
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for record in Path(folder).glob("*.dist-info/RECORD") if folder in sys.path else ():
            names.update(re.findall(r"^[^/,]+", record.read_text("utf-8", "replace"), re.MULTILINE))
    return names


def holds_libraries(folder: str) -> bool:
    has_this_one = os.path.realpath(folder) == str(Path(__file__).resolve().parents[2])
    return has_this_one or is_library(os.path.join(folder, "_")) or bool(_installed_in(folder))


def is_own(module_name: str, is_foreign: Test = is_installed) -> bool:
    """Whether the module is the user's. So is one that isn't imported: its code was pickled."""
    module = sys.modules.get(module_name)
    if module is None or module_name == "__main__":
        return module_name == "__main__" or str(module_name).partition(".")[0] not in sys.modules
    names = namespace(module)
    place = names.get("__file__") or next(iter(names.get("__path__", ())), None)
    return isinstance(place, str) and not is_foreign(place)


def is_standard(module_name: str) -> bool:
    root = str(module_name).partition(".")[0]
    return root in sys.stdlib_module_names and not is_own(module_name)


def namespace(value: object) -> dict[str, Any]:
    """`vars`, without running any code of the object's: a lazy module would import itself."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except Exception:
        return {}


def named(modules: list[str], folders: list[str], is_foreign: Test = is_installed) -> list[Path]:
    """The user's files by these module names, in the folders or on the search path."""
    candidates = (
        os.path.join(folder, *module.split(".")) + ending
        for module in filter(None, modules)
        for folder in (*folders, *sys.path)
        for ending in (".py", "/__init__.py")
    )
    found = (file for file in candidates if os.path.isfile(file) and not is_foreign(file))
    return [Path(file).resolve() for file in found]


def with_their_imports(
    files: list[Path], folders: list[str], is_foreign: Test = is_installed
) -> Iterator[tuple[Path, ast.Module]]:
    """These files and the user's files that they import in turn, each with its syntax."""
    seen: set[Path] = set()
    while files:
        if (file := files.pop()) in seen:
            continue
        seen.add(file)
        try:
            tree = ast.parse(file.read_bytes(), file)
        except (SyntaxError, ValueError, OSError):  # If it is ever imported, a worker will tell.
            continue
        yield file, tree
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                files += named([alias.name for alias in node.names], folders, is_foreign)
            elif isinstance(node, ast.ImportFrom):
                base = node.module or ""
                names = [base, *(f"{base}.{alias.name}" for alias in node.names)]
                files += named(names, [str(file.parent)] if node.level else folders, is_foreign)
