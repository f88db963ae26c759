"""What decides how a function, class or module behaves, for the fingerprint.

The user's own code counts with all that it refers to. An installed library counts by name.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tfmpload.script import files
from tfmpload.script.walk import CACHED_FUNCTION

_LINE = ("STORE_NAME", "__firstlineno__")
# Python 3.14 works out annotations late, in a function that holds the class's line number.
_ANNOTATIONS = ("__annotate__", "__annotate_func__")
_WRAPPERS = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.cached_property: "func",
    CACHED_FUNCTION: "__wrapped__",
}

# Stored fingerprints name tfmpload's own classes and functions by the modules that they were first
# released in. Each that has moved since, and that a source or `load` can refer to, is listed here.
_FIRST_MODULES = {
    name: f"tfmpload.{module}"
    for module, names in {
        "keras.data": "for_keras",
        "order.draws": "SampleInfo rng sample_info",
        "order.samplers": "Balanced Blocks Buckets Weighted",
        "pool": "Pool",
        "preloaded.file": "_Data",
        "preloaded.source": "Preloaded",
        "preloading": "preload",
        "samples.folders": "class_folders",
        "samples.pad": "Pad",
        "samples.ragged": "Ragged",
        "samples.sources": "Columns PandasObjects",
        "streams.mix": "Mix",
        "streams.pack": "Pack",
        "streams.stream": "Stream",
        "tf.checkpoint": "CheckpointCallback",
        "tf.dataset": "make_dataset",
        "tf.monitor": "Monitor",
    }.items()
    for name in names.split()
}


def parts_of(value: Any, in_format_1: bool) -> tuple[Any, ...] | None:
    """None for a value that is not code."""
    if isinstance(value, types.FunctionType):
        return _function(value)
    if isinstance(value, types.CodeType):
        arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
        handlers = getattr(value, "co_exceptiontable", b"")
        if "__firstlineno__" in value.co_names and not in_format_1:
            return _class_body(value)
        return value.co_code, value.co_consts, value.co_names, arguments, handlers
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.ModuleType):
        return (value.__name__,)
    if isinstance(value, type):
        return _class(value)
    if type(value) in _WRAPPERS:
        return (getattr(value, _WRAPPERS[type(value)]),)
    return None


def of_file(path: str) -> tuple[str, ...]:
    """A file that only the workers import, with the user's files that it imports in turn."""
    return _syntax([Path(path)], [str(Path(path).parent)])


@functools.lru_cache(maxsize=256)
def cached_properties(kind: type) -> set[str]:
    """A library's, which appear with use. The user's own may hold data, such as a list of files."""
    bases = (base for base in kind.__mro__ if not _is_own(base.__module__))
    members = (member for base in bases for member in vars(base).items())
    return {name for name, member in members if isinstance(member, functools.cached_property)}


def _function(function: types.FunctionType) -> tuple[Any, ...]:
    closure = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            closure.append(cell.cell_contents)
    if files.is_library(function.__code__.co_filename):
        wrapped = getattr(function, "__wrapped__", None)
        made_with = tuple(closure) if wrapped is None else wrapped
        return *_library_name(function), made_with
    steps = list(_instructions(function.__code__))
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    used = {name: function.__globals__[name] for name in sorted(names & set(function.__globals__))}
    attributes = sorted({step.argval for step in steps if step.opcode in dis.hasname})
    imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    imports += [f"{module}.{name}" for module in imports for name in attributes]
    return (
        function.__code__,
        function.__defaults__,
        function.__kwdefaults__,
        vars(function),
        tuple(closure),
        used,
        tuple(_module_members([*used.values(), *closure], attributes, set())),
        _syntax(files.named(imports, [], files.is_library), []),
    )


def _class_body(body: types.CodeType) -> tuple[Any, ...]:
    """From Python 3.13 on, it stores the number of its own line, which is left out here."""
    steps = [(step.opname, step.argval) for step in dis.get_instructions(body)]
    stored = steps.index(_LINE) if _LINE in steps else 0
    return tuple(step for place, step in enumerate(steps) if place != stored - 1)


def _class(kind: type) -> tuple[Any, ...]:
    if not _is_own(kind.__module__):
        return _library_name(kind)
    members = {
        name: member
        for name, member in sorted(vars(kind).items())
        if not name.startswith(("__", "_abc_")) or (callable(member) and name not in _ANNOTATIONS)
    }
    return kind.__name__, kind.__bases__, members


def _library_name(value: Any) -> tuple[str, str]:
    module, name = value.__module__, value.__qualname__
    if str(module).startswith("tfmpload."):
        module = _FIRST_MODULES.get(name.partition(".")[0], module)
    return module, name


def _module_members(values: Iterable[Any], names: list[str], seen: set[str]) -> Iterator[Any]:
    """What `helpers.resize` may stand for, where `helpers` is a module of the user's."""
    for value in values:
        if isinstance(value, types.ModuleType) and value.__name__ not in seen:
            seen.add(value.__name__)
            if _is_own(value.__name__):
                members = [vars(value)[name] for name in names if name in vars(value)]
                yield from members
                yield from _module_members(members, names, seen)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _syntax(paths: list[Path], folders: list[str]) -> tuple[str, ...]:
    """Files that may not be imported here, without their comments and layout."""
    trees = files.with_their_imports(paths, folders, files.is_library)
    return tuple(ast.dump(tree) for _, tree in trees)


def _is_own(module_name: str) -> bool:
    """Stored fingerprints count a library outside of Python's own folders as the user's code."""
    return files.is_own(module_name, files.is_library)
