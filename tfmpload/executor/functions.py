"""Functions that are given as `"file.py:name"`, so that only the workers import their file."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tfmpload.samples.spec import WORKERS_ONLY

Function = Callable[..., Any]


class InFile(NamedTuple):
    path: str
    name: str


def checked(argument: str, function: Any) -> Function | InFile:
    if callable(function):
        return function  # type: ignore[no-any-return]
    if not isinstance(function, str):
        raise TypeError(f'{argument} must be a function or "file.py:name", not {function!r:.80}.')
    path, _, name = function.rpartition(":")
    if not path.endswith(".py") or not name.isidentifier():
        raise ValueError(f'{argument} must be a function or "file.py:name", not {function!r}.')
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise ValueError(f"{argument} names the file {file}, which doesn't exist.")
    return InFile(str(file), name)


def resolved(function: Any) -> Any:
    """The function that an `InFile` names. Anything else stays as it is."""
    if not isinstance(function, InFile):
        return function
    file = Path(function.path)
    module = sys.modules.get(file.stem)
    if getattr(module, "__file__", None) != function.path:
        module = _imported(file, file.stem if module is None else f"_tfmpload_{file.stem}")
    found = getattr(module, function.name, None)
    if not callable(found):
        raise AttributeError(f"{file} defines no function {function.name!r}.")
    return found


def _imported(file: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # It may import its neighbours.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    setattr(module, WORKERS_ONLY, True)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
