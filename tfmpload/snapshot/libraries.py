"""Carries the public switches and the configuration of installed libraries to a worker."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import cloudpickle

from tfmpload.script import files
from tfmpload.script.walk import ATOMS, Reach, codes_in, function_in
from tfmpload.snapshot import per_thread, syntax
from tfmpload.snapshot.settling import Values
from tfmpload.snapshot.values import Address, Setting, role_of
from tfmpload.system import effects

# These have thousands of modules, and no switch that isn't in the table below.
_LEFT_OUT = frozenset({"tensorflow", "keras", "ray", "tfmpload", "absl", "sympy", "jax"})
# A worker runs on these, and has its own streams, variables, handlers and filters.
_WORKERS_OWN = frozenset({"logging", "os", "ray", "sys", "tfmpload", "warnings"})
_LONGEST_TEXT = 4096
_JAX = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")
_KERAS = ("floatx", "epsilon", "image_data_format")

Options = dict[Any, Any]


class _Configuration(NamedTuple):
    """Both functions get the module. `change` is called for each option that differs."""

    read: Callable[[Any], Options]
    change: Callable[[Any, Any, Any], object]


def _pair(getter: str, setter: str) -> _Configuration:
    return _Configuration(
        lambda m: {0: getattr(m, getter)()}, lambda m, _, v: getattr(m, setter)(v)
    )


def _flat(options: Options, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in options.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _pillow_plugins(image: Any) -> Options:
    return {
        name: (opener, [ending for ending, own in image.EXTENSION.items() if own == name])
        for name, opener in image.OPEN.items()
        if not opener[0].__module__.startswith("PIL.")
    }


def _add_pillow_plugin(image: Any, name: str, plugin: Any) -> None:
    image.register_open(name, *plugin[0])
    image.register_extensions(name, plugin[1])


def _parsed_flags(flags: Any) -> Options:
    given = flags.FLAGS.flags_by_module_dict().items() if flags.FLAGS.is_parsed() else ()
    return {
        flag.name: flag.value
        for module, own in given
        for flag in own
        if module.partition(".")[0] not in ("absl", "tensorflow")
    }


def _set_flag(flags: Any, name: str, value: Any) -> None:
    if name not in flags.FLAGS:  # The script has defined it, or a module that may yet do so again.
        parser = flags.ArgumentParser()
        flags.FLAGS[name] = flags.Flag(parser, None, name, None, "", allow_override=True)
    flags.FLAGS[name].value = value
    flags.FLAGS[name].using_default_value = False
    flags.FLAGS.mark_as_parsed()


_PER_THREAD = {
    "decimal": _pair("getcontext", "setcontext"),
    "numpy": _Configuration(lambda m: m.geterr(), lambda m, k, v: m.seterr(**{k: v})),
    "sklearn": _Configuration(lambda m: m.get_config(), lambda m, k, v: m.set_config(**{k: v})),
    "torch.autograd": _Configuration(
        lambda m: {0: sys.modules["torch"].is_grad_enabled()}, lambda m, _, v: m.set_grad_enabled(v)
    ),
}
_CONFIGURATIONS = {
    **_PER_THREAD,
    "absl.flags": _Configuration(_parsed_flags, _set_flag),
    "csv": _pair("field_size_limit", "field_size_limit"),
    "cv2": _pair("useOptimized", "setUseOptimized"),
    "jax": _Configuration(
        lambda m: {k: v for k in _JAX if (v := getattr(m.config, k, None)) is not None},
        lambda m, k, v: m.config.update(k, v),
    ),
    "keras": _Configuration(
        lambda m: {name: getattr(m.config, name)() for name in _KERAS},
        lambda m, k, v: getattr(m.config, f"set_{k}")(v),
    ),
    "matplotlib": _Configuration(
        lambda m: {k: v for k, v in dict.items(m.rcParams) if k not in ("backend", "interactive")},
        lambda m, k, v: m.rcParams.update({k: v}),
    ),
    "mimetypes": _Configuration(
        lambda m: {True: m.types_map, False: m.common_types},
        lambda m, is_strict, v: [m.add_type(v[ending], ending, is_strict) for ending in v],
    ),
    "nltk.data": _Configuration(lambda m: {0: m.path}, lambda m, _, v: m.path.__init__(v)),
    "pandas": _Configuration(
        lambda m: dict(_flat(m.options.d)), lambda m, k, v: m.set_option(k, v)
    ),
    "PIL.Image": _Configuration(_pillow_plugins, _add_pillow_plugin),
    "pydicom.config": _Configuration(
        lambda m: vars(m.settings), lambda m, k, v: setattr(m.settings, k, v)
    ),
    "socket": _pair("getdefaulttimeout", "setdefaulttimeout"),
    "sys": _pair("getrecursionlimit", "setrecursionlimit"),
    "torch": _pair("get_default_dtype", "set_default_dtype"),
    "torchvision": _pair("get_image_backend", "set_image_backend"),
}


class Switches(NamedTuple):
    """Pickles by the module's name, so that a worker opens only those that it imports."""

    attributes: dict[str, bytes]
    options: dict[str, dict[Any, bytes]]


def switches(reach: Reach, packages: Container[str] | None = None) -> Switches:
    """Collects all of them, as only a worker can tell which differ from a fresh import.

    With `packages`, the strings of all others stay here: one may be the key to a service.
    """
    attributes, role = {}, functools.lru_cache(None, typed=True)(role_of)
    for name in filter(_has_switches, sys.modules.copy()):
        found = _switches_of(name, reach)
        if packages is not None and name.partition(".")[0] not in packages:
            found = {key: value for key, value in found.items() if not may_be_secret(value)}
        if found:
            attributes[name] = pickle.dumps([(k, value, role(value)) for k, value in found.items()])
    configurations = [name for name in _CONFIGURATIONS if name in sys.modules]
    return Switches(attributes, {name: _options_of(name) for name in configurations})


def may_be_secret(value: Any) -> bool:
    return value is not None and not isinstance(value, (int, float, type, types.FunctionType))


def packages_behind(modules: Iterable[str]) -> set[str]:
    """The packages of these modules, those that they have imported in turn, and Python's own."""
    by_package = collections.defaultdict(list)
    for name, module in sys.modules.copy().items():
        by_package[name.partition(".")[0]].append(module)
    found = {*sys.stdlib_module_names, "__main__", "tfmpload"}
    waiting = {name.partition(".")[0] for name in modules}
    while waiting := waiting - found:
        found.add(package := waiting.pop())
        for module in by_package[package] if not files.is_own(package) else ():
            for value in list(files.namespace(module).values()):
                if issubclass(type(value), types.ModuleType):
                    waiting.add(str(files.namespace(value).get("__name__")).partition(".")[0])
                elif issubclass(type(value), (type, types.FunctionType)):
                    waiting.add(str(value.__module__).partition(".")[0])
    return found


def state(reach: Reach, names: list[str]) -> list[Any]:
    """The switches of the libraries that the code refers to, and the options of the named ones."""
    found = [pickle.dumps(_switches_of(n, reach)) for n in filter(_has_switches, reach.libraries)]
    return [*found, *(_CONFIGURATIONS[name].read(sys.modules[name]) for name in names)]


def configured(reach: Reach) -> list[str]:
    """The libraries whose options are watched between passes."""
    left_out = set(_PER_THREAD)  # A pass may begin on any thread.
    if reach.names.isdisjoint({"mimetypes", "guess_type", "guess_extension"}):
        left_out.add("mimetypes")  # Its table grows when any library of the trainer first uses it.
    return [n for n in _CONFIGURATIONS if n in sys.modules and n not in left_out and _options_of(n)]


def _has_switches(name: str) -> bool:
    root = name.partition(".")[0]
    if root in _LEFT_OUT or root in sys.stdlib_module_names or "._" in f".{name}":
        return False
    return files.namespace(sys.modules.get(name)).get("__name__") == name and not files.is_own(name)


def _switches_of(name: str, reach: Reach) -> dict[tuple[str, ...], Any]:
    """The public numbers and strings of a module, and of its classes that the code uses."""
    names = files.namespace(sys.modules.get(name)).copy()
    found: dict[tuple[str, ...], Any] = {(key,): value for key, value in _public(names)}
    for key, value in names.items() if name in reach.libraries else ():
        is_class = issubclass(type(value), type)
        if is_class and (key in reach.names or any(value is k for k in reach.library_classes)):
            found.update({(key, own): switch for own, switch in _public(vars(value))})
    return found


def is_patchable(module: str) -> bool:
    return module.partition(".")[0] not in _WORKERS_OWN and not files.is_own(module)


def functions_of_the_script() -> Iterator[Address]:
    """The places in libraries that hold a function which the script has defined."""
    for name in filter(_has_switches, sys.modules.copy()):
        for key, value in files.namespace(sys.modules.get(name)).copy().items():
            if type(value) is types.FunctionType and value.__module__ == "__main__":
                yield Address(name, (key,))


def _public(names: Any) -> Iterator[tuple[str, Any]]:
    for name, value in list(names.items()):
        if _is_switch(value) and type(name) is str and name[:1] != "_":
            yield name, value


def _is_switch(value: Any) -> bool:
    if (kind := type(value)) in (str, bytes):
        return len(value) <= _LONGEST_TEXT
    if kind is tuple:
        return len(value) <= 8 and ATOMS.issuperset(map(type, value))
    return kind in ATOMS


def _options_of(name: str) -> dict[Any, bytes]:
    """Empty if they can't be read, as in another version, or in a user's module of that name."""
    options = {}
    with contextlib.suppress(Exception):
        for key, value in _CONFIGURATIONS[name].read(sys.modules[name]).items():
            with contextlib.suppress(Exception):
                options[key] = cloudpickle.dumps(value)
    return options


class Libraries:
    """In a worker, the switches that still wait for their library to be imported."""

    current: Libraries | None = None

    def __init__(self, shipped: Switches) -> None:
        self._attributes, self._options = dict(shipped.attributes), dict(shipped.options)
        self._shipped = shipped
        Libraries.current = self

    def apply(self) -> None:
        while names := sys.modules.keys() & {*self._attributes, *self._options}:
            for name in names:
                if (data := self._attributes.pop(name, None)) is not None:
                    for key, value, role in pickle.loads(data):
                        _switch(Setting(Address(name, key), value, role))
                _configure(name, self._options.pop(name, {}))
        # The user's module may have pinned the trainer's platform as it was imported.
        effects.set_variable("JAX_PLATFORMS", "cpu")
        jax: Any = getattr(sys.modules.get("jax"), "config", None)
        if getattr(jax, "jax_platforms", "cpu") != "cpu":
            jax.update("jax_platforms", "cpu")

    def apply_to_thread(self) -> None:
        per_thread.apply_to_thread()
        for name in sys.modules.keys() & _PER_THREAD:
            _configure(name, self._shipped.options.get(name, {}))


def _switch(setting: Setting) -> None:
    own, value = setting.address.get(), setting.value
    if _is_switch(own) and (type(own), own) != (type(value), value):
        Values.current.settle(setting._replace(is_lazy=_is_set_up_on_first_use(setting)))


def _is_set_up_on_first_use(setting: Setting) -> bool:
    """Whether the library's code that gives the name its value does other work too."""
    name, scope = setting.address.names[-1], vars(sys.modules[setting.address.module])
    members = [*scope.values()]
    members += [m for each in members if issubclass(type(each), type) for m in vars(each).values()]
    functions = map(function_in, members)
    own = [f for f in functions if type(f) is types.FunctionType and f.__globals__ is scope]
    found = syntax.first_use_setters([c for f in own for c in codes_in(f.__code__)], name)
    others = {other for code in found for other in code.co_names} - {name}
    if setting.role or (type(setting.value) in (bool, int) and setting.value == 1):
        return bool(others)
    # Any other value is as likely a default that the script has replaced, and is needed at once.
    return any(other[:1] == "_" and not callable(scope.get(other, abs)) for other in others)


def _configure(name: str, options: dict[Any, bytes]) -> None:
    if not options:
        return
    module, configuration = sys.modules[name], _CONFIGURATIONS[name]
    own = _options_of(name)
    for key, data in options.items():
        if own.get(key) != data:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The script has been warned when it set them.
                configuration.change(module, key, pickle.loads(data))
