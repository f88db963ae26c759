"""The user's functions, which may be `async`, or a `"file.py:name"` that only workers import."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfmpload.errors import shown, without_secrets
from tfmpload.samples.spec import WORKERS_ONLY
from tfmpload.snapshot import importing
from tfmpload.snapshot.importing import InFile

Function = Callable[..., Any]


def checked(argument: str, function: Any) -> Function | InFile:
    if callable(function):
        return function  # type: ignore[no-any-return]
    if not isinstance(function, str):
        raise TypeError(f'{argument} must be a function or "file.py:name", not {shown(function)}.')
    path, _, name = function.rpartition(":")
    if not path.endswith(".py") or not name.isidentifier():
        raise ValueError(f'{argument} must be a function or "file.py:name", not {shown(function)}.')
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise ValueError(without_secrets(f"{argument} names the file {file}, which doesn't exist."))
    return InFile(str(file), name)


def is_async(function: Any) -> bool:
    if isinstance(function, InFile):
        with contextlib.suppress(SyntaxError, ValueError, OSError):  # Its import will tell.
            body = ast.parse(Path(function.path).read_bytes()).body
            return any(type(n) is ast.AsyncFunctionDef and n.name == function.name for n in body)
        return False
    while isinstance(function, functools.partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def resolved(function: Any) -> Any:
    """A plain function, for an `InFile` and for an `async` one. Any other stays as it is."""
    function = _named(function) if isinstance(function, InFile) else function
    return _on_loop(function) if is_async(function) else function


def set_up(given: dict[str, Any]) -> dict[str, Any]:
    """Resolves a job's parts, and calls `setup`: in the event loop, if any function is `async`."""
    parts = {name: part if name == "source" else resolved(part) for name, part in given.items()}
    if (setup := parts.get("setup")) is not None:
        needs_loop = any(is_async(part) for name, part in given.items() if name != "source")
        (_on_loop(setup) if needs_loop and not _is_on_loop(setup) else setup)()
    return parts


def _on_loop(function: Function) -> Function:
    from tfmpload.executor.awaiting import on_loop  # asyncio is slow to import.

    return functools.partial(on_loop, function)


def _is_on_loop(function: Function) -> bool:
    return (
        getattr(getattr(function, "func", None), "__module__", "") == "tfmpload.executor.awaiting"
    )


def _named(function: InFile) -> Any:
    file = Path(function.path)
    module = sys.modules.get(file.stem)
    if getattr(module, "__file__", None) != function.path:
        module = _imported(file, file.stem if module is None else f"_tfmpload_{file.stem}")
    found = getattr(module, function.name, None)
    if not callable(found):
        raise AttributeError(f"{file} defines no function {function.name!r}.")
    return found


def _imported(file: Path, name: str) -> Any:
    spec = importing.spec_of(name, str(file))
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
