"""Foresees which libraries a job's workers will import, so that a template can do that once.

A wrong guess costs time, and changes no result: see `hidden.py`.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import importlib.util
import itertools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tfmpload.executor.protocol import Job
from tfmpload.script import files
from tfmpload.script.walk import Reach, function_in
from tfmpload.snapshot.importing import ImportedFiles, InFile, ModuleText
from tfmpload.snapshot.values import Address
from tfmpload.sources.pydataset import is_keras_base

# The libraries that are known to work after a fork, if they have only been imported before it.
# Each has the rough seconds of its import. Any other, such as Polars, each worker imports itself.
FORKABLE = {
    "PIL": 0.02,
    "albumentations": 3.0,
    "av": 0.1,
    "cv2": 0.05,
    "h5py": 0.03,
    "jax": 1.0,
    "keras": 7.0,
    "numba": 0.3,
    "pandas": 0.3,
    "pyarrow": 0.1,
    "scipy": 0.3,
    "sklearn": 1.0,
    "tensorflow": 7.0,
    "tokenizers": 0.01,
    "torch": 1.5,
}
# Code often keeps these out of the workers on purpose, so a template needs better evidence.
_FRAMEWORKS = frozenset({"jax", "keras", "tensorflow"})
_UNINDENTED_IMPORT = re.compile(rb"^(?:import|from) (\w+)", re.MULTILINE)


class Imports(NamedTuple):
    """For a template. A library's name may go on to a module, or to what a module defines."""

    job_module: str
    libraries: tuple[str, ...]

    def given(self, patched: Iterable[Address]) -> Imports:
        """Without libraries, if their import might pick up a function that the user has put in."""
        for address in patched:
            value = address.get()
            home = getattr(value, "__module__", None) if callable(value) else address.module
            if _root(str(home)) != _root(address.module):
                return self._replace(libraries=())
        return self

    def can_use(self, other: Imports) -> bool:
        """Whether a template of those lacks little, and has not much more to wait for."""
        own, others = ({*map(_root, each.libraries)} for each in (self, other))
        common, extra, missing = (
            sum(map(FORKABLE.__getitem__, names))
            for names in (own & others, others - own, own - others)
        )
        return extra <= common and missing <= common / 10


def of(job: Job, taken: ImportedFiles, threads: int) -> Imports:
    names = _foreseen(job, taken, threads) if sys.platform == "linux" else []
    for root in {*map(_root, names)} - FORKABLE.keys() - sys.stdlib_module_names:
        names += () if files.is_own(root) and root in sys.modules else _imported_by_library(root)
    known = [n for n in dict.fromkeys(names) if _root(n) in FORKABLE and _is_installed(_root(n))]
    if known:  # In the script's order, where a package comes after those that it imports.
        places = {name: place for place, name in enumerate(sys.modules.copy())}
        known.sort(key=lambda name: places.get(_root(name), len(places)))
    return Imports(type(job).__module__, tuple(known))


def _foreseen(job: Job, taken: ImportedFiles, threads: int) -> list[str]:
    used = Reach(job.parts, by_names=())
    values = [visit.value for visit in used.visits]
    # A `PyDataset` of the script's gets another base class in a worker.
    left_out = _FRAMEWORKS if any(is_keras_base(v) for v in used.library_classes) else frozenset()
    names = [name for name in used.libraries if _root(name) not in left_out] + list(used.modules)
    if threads == 1:  # A worker's other threads can't take a library from its template.
        names += _imported_in_functions(job, values, used.names)
    folders, unread = [], []
    for each in values:
        if type(each) is InFile and each.path in taken.unread:
            folders.append(str(Path(each.path).parent))
            unread.append((taken.unread[each.path], each.name if threads == 1 else ""))
    seen, found = set[object](), []
    while names or unread:
        if unread:
            source, function = unread.pop()
            if (source.path, function) not in seen:
                seen.add((source.path, function))
                if _prepares_imports(source.text):
                    return []
                names += _top_imports(source.text, function)
        elif (name := names.pop(0)) and name not in seen:
            seen.add(name)
            found.append(name)
            if isinstance(module := taken.modules.get(name), ModuleText):
                package = files.namespace(sys.modules.get(name)).get("__package__") or ""
                for imported in _top_imports(module.text, ""):
                    with contextlib.suppress(ImportError):
                        names.append(importlib.util.resolve_name(imported, package))
            elif taken.unread and name not in sys.modules:
                paths = map(str, files.named([name], folders))
                unread += [(taken.unread[path], "") for path in paths if path in taken.unread]
            names.append(name.rpartition(".")[0])
    return found


def _imported_in_functions(job: Job, values: list[object], mentioned: set[str]) -> list[str]:
    """Nothing if the code has to do with environment variables, which it may set for an import."""
    if not mentioned.isdisjoint({"environ", "putenv"}):
        return []
    parts = [getattr(part, "__code__", None) for part in job.parts.values()]
    names = []
    for function in map(function_in, values):
        if type(function) is not types.FunctionType:
            continue
        code, owner = function.__code__, function.__qualname__.rpartition(".")[0]
        is_part = code in parts or code.co_name in ("__call__", "__getitem__", "__iter__")
        is_method = owner and not owner.endswith("<locals>")
        is_called = is_part or not is_method or code.co_name in mentioned
        if is_called and files.is_own(function.__globals__.get("__name__", "")):
            for name, is_certain in _imports_in(code):
                if (is_part and is_certain) or _root(name) not in _FRAMEWORKS:
                    names.append(name)
    return names


def _imports_in(code: types.CodeType) -> Iterator[tuple[str, bool]]:
    """Each with whether it comes before any branch."""
    base, is_certain = "", True
    has_imports = dis.opmap["IMPORT_NAME"] in code.co_code[::2]
    for step in dis.get_instructions(code) if has_imports else ():
        is_certain &= step.opcode not in dis.hasjrel and step.opcode not in dis.hasjabs
        if step.opname == "IMPORT_NAME":
            yield (base := step.argval), is_certain
        elif step.opname == "IMPORT_FROM":
            yield f"{base}.{step.argval}", is_certain


@functools.lru_cache(maxsize=1024)
def _top_imports(text: bytes, function: str) -> list[str]:
    """What a module imports under no condition, and what its function of that name does."""
    statements, names = _statements(text), []
    for node in statements:
        is_called = isinstance(node, ast.FunctionDef) and node.name == function
        if isinstance(node, (ast.Try, ast.With)) or (
            is_called and isinstance(node, ast.FunctionDef)
        ):
            statements += node.body
        elif isinstance(node, ast.Import):
            names += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (f"{node.module}." if node.module else "")
            names += [base + each.name for each in node.names]
    return [name.removesuffix(".*") for name in names]


@functools.lru_cache(maxsize=1024)
def _prepares_imports(text: bytes) -> bool:
    """Whether a file that only workers run sets a variable or an attribute before an import."""
    statements = _statements(text)
    while statements and not any(
        isinstance(node, (ast.Import, ast.ImportFrom)) for node in ast.walk(statements[-1])
    ):
        statements.pop()
    top = [node for node in statements if not isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    return any(
        isinstance(node, ast.Attribute) and (node.attr == "environ" or type(node.ctx) is ast.Store)
        for node in itertools.chain(*map(ast.walk, top))
    )


def _statements(text: bytes) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except (SyntaxError, ValueError):  # A worker will tell.
        return []


@functools.lru_cache(maxsize=1024)
def _imported_by_library(name: str) -> list[str]:
    """The packages that its first file imports, as torchvision's does torch."""
    with contextlib.suppress(OSError):
        if (file := _file_of(name)).endswith(".py") and files.is_installed(file):
            return [each.decode() for each in _UNINDENTED_IMPORT.findall(Path(file).read_bytes())]
    return []


def _is_installed(name: str) -> bool:
    return bool(file := _file_of(name)) and files.is_installed(file)


def _file_of(name: str) -> str:
    if name in sys.modules:
        return str(files.namespace(sys.modules[name]).get("__file__") or "")
    with contextlib.suppress(Exception):  # From an import hook of the user's.
        return getattr(importlib.util.find_spec(name), "origin", None) or ""
    return ""


def _root(name: str) -> str:
    return name.partition(".")[0]
