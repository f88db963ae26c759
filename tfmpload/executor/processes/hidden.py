"""The libraries that a template has imported. A worker sees each only once it imports it.

So all that happens in a fresh interpreter before and after an import happens here in the same
order, and a library that the worker never asks for makes no difference. At that import the worker
checks that a real one would have come out the same. If not, a fresh interpreter takes its place.
"""

from __future__ import annotations

import collections
import copy
import itertools
import os
import pickle
import random
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

import numpy as np

from tfmpload.samples import draws
from tfmpload.script import files
from tfmpload.snapshot import reporting
from tfmpload.snapshot.importing import TextLoader
from tfmpload.system import effects

_NO_CODE = compile("", "", "exec")
# Each import of Polars and of OpenCV changes one of these, which tell another import nothing.
_HARMLESS_VARIABLES = frozenset({"_RJEM_MALLOC_CONF", "LD_LIBRARY_PATH"})


class _Effects(NamedTuple):
    """What an import has done outside of its own modules."""

    filters: list[tuple[Any, bool]]  # Of `warnings`, each with whether it was put at the end.
    reports: list[bytes]


class HiddenLibraries:
    """A finder for `sys.meta_path`. The template fills it, and each worker has its own copy."""

    def __init__(self) -> None:
        self._packages: dict[str, dict[str, Any]] = {}  # The modules of each, by their names.
        self._brings: dict[str, set[str]] = collections.defaultdict(set)  # Other packages.
        self._looking: set[tuple[int, str]] = set()  # Threads, and the names that they look for.
        self._imported: set[str] = set()
        self._effects: dict[str, _Effects] = {}
        self._variables: dict[str, str] = {}  # Those that the imports have set.
        self._environment: dict[str, str] = {}  # As it must be at an import in the worker.
        self._folder = ""
        self._uses_random = False
        self._unseeded: list[random.Random] = []
        self._resign: Callable[[str], None] | None = None

    def fill(self, names: Iterable[str]) -> str:
        """In the template: imports these. Returns why it can't be forked then, or else nothing."""
        before, self._environment, self._folder = set(sys.modules), dict(os.environ), os.getcwd()
        seed_python, entropy = random.Random.seed, list[tuple[int, object]]()

        def seed(generator: random.Random, a: Any = None, *rest: Any, **options: Any) -> None:
            self._unseeded += [generator] * (a is None)
            seed_python(generator, a, *rest, **options)

        def randbits(count: int) -> int:
            maker = sys._getframe(1).f_globals.get("__name__")
            entropy.append((random.SystemRandom().getrandbits(count), maker))
            return entropy[-1][0]

        draws.dedicate_process(has_one_thread=True)
        with (
            effects.attribute_replaced(random.Random, "seed", seed),
            effects.attribute_replaced(np.random.bit_generator, "randbits", randbits),
        ):
            for name in names:
                self._import(name)
        self._uses_random = "random" in vars(random)
        random.random  # noqa: B018  Its functions are back, for each worker to hide again.
        # A generator of NumPy's holds on to its seed. SciPy makes some only for its docstrings.
        entropy.append((random.SystemRandom().getrandbits(128), None))
        *counts, unheld = [sys.getrefcount(pair[0]) for pair in entropy]
        if makers := [pair[1] for pair, n in zip(entropy, counts, strict=False) if n > unheld]:
            return f"{makers[0]} keeps a generator whose draws all workers would have in common"
        self._variables = {k: v for k, v in os.environ.items() if self._environment.get(k) != v}
        for name in self._variables.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment)
        self._imported = sys.modules.keys() - before
        return ""

    def hide(self) -> None:
        """What no import could find stays, such as a name that compiled code has registered."""
        names = self._imported
        for name in [name for name in sys.modules if name in names]:
            root = name.partition(".")[0]
            spec: Any = files.namespace(sys.modules.get(root)).get("__spec__")
            is_package = root in names and getattr(spec, "name", None) == root
            if is_package and (spec.origin or spec.submodule_search_locations):
                # A worker writes to the page of each name. New copies lie together on a few.
                self._packages.setdefault(root, {})[name.encode().decode()] = sys.modules[name]
        for root, modules in self._packages.items():
            for name, module in modules.items():
                self._brings[root].update(_packages_in(module))
                del sys.modules[name]
        sys.meta_path.insert(0, self)
        for root in [root for root in self._packages if self._found_elsewhere(root) is None]:
            sys.modules.update(self._packages.pop(root, {}))

    def hand_to_worker(self, resign: Callable[[str], None]) -> None:
        """Right after the fork. What had a seed from the system gets a new one."""
        self._resign = resign
        np.random.seed()
        for generator in self._unseeded:
            generator.seed()
        if torch := self._packages.get("torch", sys.modules).get("torch"):
            torch.default_generator.seed()

    def stop_checking(self) -> None:
        """For the libraries' exit handlers."""
        self._resign = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        modules = self._packages.get(name)
        if modules is None or (threading.get_ident(), name) in self._looking:
            return None
        if (spec := self._found_elsewhere(name)) is None:
            return None
        if spec.origin != _origin(modules[name]) and self._resign is not None:
            self._resign(f"the loading code imports another {name}")
        is_watched = isinstance(spec.loader, TextLoader)
        (spec := copy.copy(spec)).loader = _Revealer(self, name, spec.origin or "", is_watched)
        return spec

    def reveal(self, name: str) -> types.ModuleType:
        """Puts the package into `sys.modules`, with those that its import would have brought."""
        names = [name] if name in self._packages else []
        for each in names:
            names += sorted((self._brings[each] & self._packages.keys()).difference(names))
        module: types.ModuleType = self._packages.get(name, sys.modules)[name]
        if not sys.stdlib_module_names.issuperset(names):
            if self._resign is not None and (reason := self._difference(name, names)):
                self._resign(reason)
            os.environ.update(self._variables)
            self._environment, self._variables = {**self._environment, **self._variables}, {}
        if self._uses_random:
            random.random  # noqa: B018  The worker seeds it from now on.
        for each in reversed(names):
            sys.modules.update(self._packages.get(each, {}))
            self._packages.pop(each, None)  # Only now, as another thread may be importing it.
            filters, reports = self._effects.pop(each, ((), ()))
            for (action, text, kind, place, line), is_last in filters:
                patterns = [getattr(part, "pattern", part or "") for part in (text, place)]
                warnings.filterwarnings(action, patterns[0], kind, patterns[1], line, is_last)
            for report in reports:
                reporting.send(pickle.loads(report))
        # A real import tells audit hooks of each module, and so of a package that is nearly whole.
        sys.audit("import", name, None, sys.path, sys.meta_path, sys.path_hooks)
        return module

    def _import(self, name: str) -> None:
        root, (package, _, last) = name.partition(".")[0], name.rpartition(".")
        own = self._effects.setdefault(root, _Effects([], []))
        before, filters = set(sys.modules), list(warnings.filters)
        reporting.connect(own.reports.append)
        try:
            __import__(package or name, fromlist=[last] if package else [])
        except ModuleNotFoundError as error:
            # The worker will meet that itself, if its code comes so far.
            if root not in sys.modules or not f"{name}.".startswith(f"{error.name}."):
                raise
        new = [each for each in warnings.filters if each not in filters]
        first = list(itertools.takewhile(new.__contains__, warnings.filters))
        own.filters.extend([(each, False) for each in reversed(first)])
        own.filters.extend([(each, True) for each in new[len(first) :]])
        self._brings[root].update(each.partition(".")[0] for each in sys.modules.keys() - before)

    def _difference(self, name: str, packages: list[str]) -> str:
        """Why an import of these in the worker, now, might not give what the template's has."""
        now, then = dict(os.environ), self._environment
        variables = (now.keys() | then.keys()) - _HARMLESS_VARIABLES
        if changed := sorted(each for each in variables if now.get(each) != then.get(each)):
            return f"the loading code changes {changed[0]} before it imports {name}"
        if os.getcwd() != self._folder:
            return f"the loading code changes the working directory before it imports {name}"
        if threading.current_thread() is not threading.main_thread():
            # Another thread could use the library before it has the script's settings.
            return f"a thread of the loading code imports {name}"
        for each in packages:
            module, found = self._packages[each][each], None
            if sys.modules.get(each, module) is module:
                try:
                    found = self._found_elsewhere(each)
                except Exception:  # From an import hook.
                    found = None
            if found is None or found.origin != _origin(module):
                return f"the loading code would give {name} another {each}"
        return ""

    def _found_elsewhere(self, name: str) -> ModuleSpec | None:
        """What an import would find without this finder, which the others may ask in turn."""
        self._looking.add(key := (threading.get_ident(), name))
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            return next(filter(None, (each.find_spec(name, None) for each in finders)), None)
        finally:
            self._looking.discard(key)


class _Revealer(TextLoader):
    """Loads a hidden package. As after any import, the worker then applies the script's values."""

    def __init__(self, hidden: HiddenLibraries, name: str, path: str, is_watched: bool) -> None:
        super().__init__(name, path)
        self._hidden, self._is_watched = hidden, is_watched

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        module = self._hidden.reveal(self.name)
        self._own_spec = module.__spec__  # Python is about to replace it.
        return module

    def get_code(self, name: str) -> types.CodeType:
        return _NO_CODE

    def exec_module(self, module: types.ModuleType) -> None:
        module.__spec__ = self._own_spec
        if self._is_watched:
            super().exec_module(module)


def _origin(module: Any) -> str | None:
    return files.namespace(module)["__spec__"].origin  # type: ignore[no-any-return]


def _packages_in(module: Any) -> set[str]:
    """Those whose modules, classes, functions and objects it holds."""
    names = set()
    for value in list(files.namespace(module).values()):
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            name = files.namespace(value).get("__name__")
        elif kind is types.FunctionType:
            name = value.__module__
        else:
            members = type.__getattribute__(value if issubclass(kind, type) else kind, "__dict__")
            name = members.get("__module__")
        if type(name) is str:
            names.add(name)
    return {name.partition(".")[0] for name in names}
