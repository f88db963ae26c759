"""Has a worker import the user's files as the script read them, whatever is on disk by now."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import marshal
import os
import sys
import threading
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from tfmpload.errors import WorkerError
from tfmpload.script import files
from tfmpload.script.walk import codes_in, function_in
from tfmpload.snapshot import reporting, syntax

_MOST_UNREAD_FILES = 100  # Each has to be parsed.
_PYC_HEADER_BYTES = 16


class ModuleText(NamedTuple):
    path: str
    text: bytes
    code: types.CodeType | None = None  # What the script ran, if the text may be a later one.

    def __reduce__(self) -> Any:
        return _unmarshalled, (marshal.dumps(tuple(self)),)


def _unmarshalled(data: bytes) -> ModuleText:
    return ModuleText(*marshal.loads(data))


class ImportedFiles(NamedTuple):
    modules: dict[str, ModuleText | str]  # The user's. A string says why a worker can't have one.
    unread: dict[str, ModuleText]  # The files that only the workers will import, by their paths.
    folders: dict[str, str]  # Where the script has found each other top-level module.


_texts_read: dict[
    str, tuple[ModuleSpec, ModuleText]
] = {}  # By the path. A reload makes a new spec.


def snapshot(unread: dict[str, ModuleText]) -> ImportedFiles:
    sources, folders, main = {}, {}, sys.modules.get("__main__")
    for name, module in sys.modules.copy().items():
        spec = files.namespace(module).get("__spec__")
        if module is main or not isinstance(spec, ModuleSpec) or not spec.has_location:
            continue
        origin = str(spec.origin)
        if origin.endswith(".py") and not files.is_library(origin) and files.is_own(name):
            sources[name] = _as_imported(module, spec, os.path.realpath(origin))
        elif "." not in name:
            folder = os.path.dirname(origin)
            folders[name] = os.path.dirname(folder) if spec.parent == name else folder
    return ImportedFiles(sources, unread, folders)


def unread_files(imports: Iterable[str], paths: list[str]) -> dict[str, ModuleText]:
    """These files, the user's modules of these names, and those that they import in turn."""
    folders = [os.path.dirname(path) for path in paths]
    later = files.named([name for name in imports if name not in sys.modules], folders)
    found = files.with_their_imports([*later, *map(Path, paths)], folders)
    first = itertools.islice(found, _MOST_UNREAD_FILES)
    return {str(file): ModuleText(str(file), file.read_bytes()) for file, _ in first}


def with_their_imports(names: Iterable[str], taken: ImportedFiles) -> set[str]:
    """These modules, their packages, and all that the user's among them import."""
    found, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) and name not in found:
            found.add(name)
            waiting.append(name.rpartition(".")[0])
            if isinstance(source := taken.modules.get(name), ModuleText):
                package = sys.modules[name].__package__ or ""
                for full, _ in syntax.imports(source.text):
                    with contextlib.suppress(ImportError):
                        waiting.append(importlib.util.resolve_name(full, package))
    return found


def _as_imported(module: types.ModuleType, spec: ModuleSpec, path: str) -> ModuleText | str:
    """The text that the module was imported from, or the error to raise if that is lost.

    A file that is newer than this process counts only if it matches the module's functions.
    """
    import psutil  # A worker starts sooner without it.

    known_spec, known = _texts_read.get(path, (None, None))
    text, is_older_than_process = b"", False
    with contextlib.suppress(OSError):
        text = Path(path).read_bytes()
        changed = max(os.path.getmtime(path), os.path.getctime(path))
        is_older_than_process = changed < psutil.Process().create_time()
    candidates = [known] if known and known_spec is spec else []
    # Another loader, such as pytest's, may compile the same text to other code.
    if is_older_than_process or not isinstance(spec.loader, SourceFileLoader):
        return candidates[0] if candidates else _remember(spec, ModuleText(path, text))
    cached: list[ModuleText] = []
    with contextlib.suppress(OSError, ValueError, EOFError, TypeError):
        data = Path(str(spec.cached)).read_bytes()[_PYC_HEADER_BYTES:]
        cached.append(ModuleText(path, text, marshal.loads(data)))
    on_disk = [ModuleText(path, text)] if os.path.exists(path) else []
    # Unless bytecode is written, that in the cache may be older than the import.
    candidates += [*on_disk, *cached] if sys.dont_write_bytecode else [*cached, *on_disk]
    for candidate in candidates:
        with contextlib.suppress(SyntaxError, ValueError):
            code = candidate.code or compile(candidate.text, path, "exec", dont_inherit=True)
            if _defines_functions_of(module, code):
                return _remember(spec, candidate._replace(code=code))
    return (
        f"{path} has been changed since the script imported it, so the workers would run other "
        f"code than the script. Call importlib.reload({spec.name}), or start the script again."
    )


def _remember(spec: ModuleSpec, source: ModuleText) -> ModuleText:
    _texts_read[source.path] = spec, source
    return source


def _defines_functions_of(module: types.ModuleType, code: types.CodeType) -> bool:
    """Whether the code defines the module's functions. Leftovers from a reload don't count."""
    compiled = {_without_lines(each) for each in codes_in(code)}
    names = {name for name, *_ in compiled}
    live = _codes_of(list(vars(module).values()), module, depth=4)
    return all(_without_lines(each) in compiled for each in live if each.co_name in names)


def _without_lines(code: types.CodeType) -> tuple[Any, ...]:
    """The code without its line numbers, which a new comment would change."""
    constants = [
        _without_lines(c) if isinstance(c, types.CodeType) else (type(c), c) for c in code.co_consts
    ]
    return code.co_name, code.co_code, code.co_names, code.co_varnames, *constants


def _codes_of(members: list[Any], module: types.ModuleType, depth: int) -> Iterator[types.CodeType]:
    """The code of the module's functions, also in its classes and under decorators."""
    for member in map(function_in, members if depth else ()):
        if type(member) is types.FunctionType and member.__globals__ is vars(module):
            if member.__code__.co_filename == module.__file__:
                yield member.__code__
        elif issubclass(type(member), type) and member.__module__ == module.__name__:
            yield from _codes_of(list(vars(member).values()), module, depth - 1)
        if callable(member) and "__wrapped__" in files.namespace(member):
            yield from _codes_of([member.__wrapped__], module, depth - 1)


class _Importer(threading.local):
    """A worker's finder, ahead of the one for `sys.path`."""

    taken = ImportedFiles({}, {}, {})
    after_import: ClassVar[Callable[[list[str]], None]]

    def __init__(self) -> None:
        self.unfinished: list[str] = []  # The modules that this thread is importing.

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if isinstance(source := self.taken.modules.get(name), str):
            raise WorkerError(source)
        if source is None:
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            finders: list[Any] = [(each, path) for each in later if hasattr(each, "find_spec")]
            # A package such as OpenCV's imports another module of its own name.
            if name in self.taken.folders and name not in self.unfinished:
                finders.insert(0, (PathFinder, [self.taken.folders[name]]))
            specs = (finder.find_spec(name, at, target) for finder, at in finders)
            spec: ModuleSpec | None = next(filter(None, specs), None)
            if spec is not None:
                if type(spec.loader) is SourceFileLoader:
                    spec.loader = TextLoader(name, spec.loader.path)
                return spec
            candidates = (  # It may have been deleted.
                os.path.realpath(os.path.join(folder, name.rpartition(".")[2] + ending))
                for folder in ((path or sys.path) if self.taken.unread else ())
                for ending in (".py", "/__init__.py")
            )
            if (source := next(filter(None, map(self.taken.unread.get, candidates)), None)) is None:
                return None
        return spec_of(name, source.path)

    def importing(self, name: str, step: Callable[[], None]) -> None:
        self.unfinished.append(name)
        try:
            step()
            _Importer.after_import(self.unfinished[:-1])
        finally:
            self.unfinished.pop()


_importer = _Importer()


class TextLoader(SourceFileLoader):
    def get_code(self, name: str) -> types.CodeType | None:
        if (source := _sent(name, self.path)) is None:
            if not files.is_installed(self.path):  # The script could not foresee this import.
                reporting.send(reporting.Imported(self.path, zlib.crc32(self.get_data(self.path))))
            return super().get_code(name)
        with contextlib.suppress(OSError):
            if source.code is None and self.get_data(self.path) == source.text:
                return super().get_code(name)  # Its cached bytecode will do.
        return source.code or self.source_to_code(source.text, self.path)

    def exec_module(self, module: types.ModuleType) -> None:
        _importer.importing(self.name, lambda: SourceFileLoader.exec_module(self, module))


def spec_of(name: str, path: str) -> ModuleSpec | None:
    """A spec for the file. In a worker, it runs the text that the script has sent."""
    loader = TextLoader(name, path) if _importer in sys.meta_path else None
    return importlib.util.spec_from_file_location(name, path, loader=loader)


def text_of(name: str) -> bytes:
    """The text of a module that this worker has imported. Empty if it has none."""
    path = str(files.namespace(sys.modules.get(name)).get("__file__"))
    if source := _sent(name, path):
        return source.text
    return Path(path).read_bytes() if path.endswith(".py") and os.path.isfile(path) else b""


def _sent(name: str, path: str) -> ModuleText | None:
    modules, unread, *_ = _importer.taken
    source = modules.get(name) or (unread.get(os.path.realpath(path)) if unread else None)
    return source if isinstance(source, ModuleText) else None


def install(taken: ImportedFiles, after_import: Callable[[list[str]], None]) -> None:
    """In a worker. `after_import` gets the half-imported modules. It is called at once, too."""
    _Importer.taken, _Importer.after_import = taken, after_import
    if _importer not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _importer)
    _importer.importing("", lambda: None)


class InFile(NamedTuple):
    path: str
    name: str
