"""Has a worker import the user's files as the script read them, whatever is on disk by now."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import sys
import threading
import time
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

from tfmpload import effects
from tfmpload.script import files
from tfmpload.script.notices import Notices
from tfmpload.script.walk import Reach, codes_in

_MOST_UNREAD_FILES = 100  # Each has to be parsed. An edit to a further one is warned of.


class Snapshot(NamedTuple):
    texts: dict[str, bytes]  # By the file's real path.
    paths: dict[str, str]  # Of the modules that the script has imported, by their names.
    time: float


# What each file held when it was first needed after its import. A reload makes a new spec.
_texts: dict[str, tuple[ModuleSpec, bytes]] = {}


def snapshot(reach: Reach, in_files: list[str], notices: Notices) -> Snapshot:
    """Of the user's modules, and of the files that only the workers will import."""
    texts, paths, now = {}, {}, time.time()
    for name, module in own_modules().items():
        spec = module.__spec__
        if spec is not None and spec.has_location and str(spec.origin).endswith(".py"):
            with contextlib.suppress(OSError):
                path = os.path.realpath(str(spec.origin))
                if path not in _texts or _texts[path][0] is not spec:
                    _texts[path] = spec, Path(path).read_bytes()
                paths[name], texts[path] = path, _texts[path][1]
    folders = [os.path.dirname(path) for path in in_files]
    later = files.named([name for name in reach.imports if name not in sys.modules], folders)
    unread = files.with_their_imports([*later, *map(Path, in_files)], folders)
    for file, _ in itertools.islice(unread, _MOST_UNREAD_FILES):
        if str(file) not in texts:
            texts[str(file)] = file.read_bytes()
    for name, module in reach.modules.items():
        if name in paths and _has_other_code(module, paths[name], texts[paths[name]]):
            notices.say(
                f"{paths[name]} has been edited since it was imported. The workers run the edited "
                "code, and this process the old. Reload the module, or start again."
            )
    return Snapshot(texts, paths, now)


def own_modules() -> dict[str, types.ModuleType]:
    """The user's modules that have been imported, without the script itself."""
    main = sys.modules.get("__main__")
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), types.ModuleType) and module is not main and files.is_own(name)
    }


def _has_other_code(module: types.ModuleType, path: str, text: bytes) -> bool:
    import psutil  # A worker starts sooner without it.

    try:
        # Another loader, such as pytest's, may compile the same text to other code.
        if type(module.__loader__) is not SourceFileLoader:
            return False
        if os.path.getmtime(path) < psutil.Process().create_time():
            return False
        codes = set(codes_in(compile(text, path, "exec", dont_inherit=True)))
    except OSError:
        return False
    except (SyntaxError, ValueError):
        return True
    members = list(vars(module).values())
    members += [m for each in members if type(each) is type for m in vars(each).values()]
    return any(
        type(member) is types.FunctionType
        and member.__code__.co_filename == module.__file__
        and member.__code__ not in codes
        for member in members
    )


class _Importer:
    """A worker's hooks in the import system. As a finder, it finds files that are gone."""

    def __init__(self) -> None:
        self.snapshot = Snapshot({}, {}, 0.0)
        self.after_import: Callable[[], None] = lambda: None
        self._thread = threading.local()
        self._notices = Notices()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        candidates = (
            os.path.realpath(os.path.join(folder, name.rpartition(".")[2] + ending))
            for folder in path or sys.path
            for ending in (".py", "/__init__.py")
        )
        texts, paths, _ = self.snapshot
        file = paths.get(name) or next(filter(texts.__contains__, candidates), None)
        return importlib.util.spec_from_file_location(name, file) if file else None

    def get_code(self, original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
        texts, paths, taken = self.snapshot
        if name not in paths and files.is_installed(loader.path):
            return original(loader, name)
        if (text := texts.get(paths.get(name) or os.path.realpath(loader.path))) is None:
            if os.path.getmtime(loader.path) > taken:
                self._notices.say(
                    f"{loader.path} has been edited since the workers first started, and one of "
                    "them has now imported it. Import it in the script, so that all run the same."
                )
            return original(loader, name)
        with contextlib.suppress(OSError):
            if loader.get_data(loader.path) == text:  # Then its cached bytecode will do.
                return original(loader, name)
        return loader.source_to_code(text, loader.path)

    def exec_module(self, original: Callable[..., None], loader: Any, module: Any) -> None:
        self.importing(lambda: original(loader, module))

    def importing(self, step: Callable[[], None]) -> None:
        """Only after the outermost import is no module half finished."""
        if getattr(self._thread, "is_importing", False):
            return step()
        self._thread.is_importing = True
        try:
            step()
            self.after_import()
        finally:
            self._thread.is_importing = False


_importer = _Importer()


def install(taken: Snapshot, after_import: Callable[[], None]) -> None:
    """In a worker. `after_import` is also called at once, for what is imported already."""
    _importer.snapshot, _importer.after_import = taken, after_import
    if _importer not in sys.meta_path:
        sys.meta_path.append(_importer)
    effects.wrap(SourceFileLoader, "get_code", _importer.get_code)
    effects.wrap(SourceFileLoader, "exec_module", _importer.exec_module)
    _importer.importing(lambda: None)
