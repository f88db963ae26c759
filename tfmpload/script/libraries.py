"""Carries the public switches and the configuration of installed libraries to a worker."""

from __future__ import annotations

import contextlib
import pickle
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle

from tfmpload.script import files
from tfmpload.script.values import Address, Setting, is_done_flag, is_of_this_process
from tfmpload.script.walk import ATOMS, Reach

# These have thousands of modules, and no switch that isn't in the table below.
_LEFT_OUT = frozenset({"tensorflow", "keras", "ray", "tfmpload", "absl", "sympy", "jax"})
_OF_THE_PROCESS = re.compile("thread|worker|cpu|device|version", re.IGNORECASE)
_LONGEST_TEXT = 4096
_ALIASED = (bool, int, float, complex, str, object)  # As in `np.int = int`, for old code.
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
        lambda m: {"jax_enable_x64": m.config.jax_enable_x64}, lambda m, k, v: m.config.update(k, v)
    ),
    "keras": _Configuration(
        lambda m: {name: getattr(m.config, name)() for name in _KERAS},
        lambda m, k, v: getattr(m.config, f"set_{k}")(v),
    ),
    "matplotlib": _Configuration(
        lambda m: {k: v for k, v in dict.items(m.rcParams) if k not in ("backend", "interactive")},
        lambda m, k, v: m.rcParams.update({k: v}),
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
    """Both are by the module's name, and pickled: a worker opens only what it imports."""

    attributes: dict[str, bytes]
    options: dict[str, dict[Any, bytes]]


def switches(reach: Reach) -> tuple[Switches, list[Setting]]:
    """In the script. Only a worker can tell which of them differ from a fresh import.

    It also gives the script's own functions that stand in the place of a library's.
    """
    attributes, patches = {}, []
    for name, module in sys.modules.copy().items():
        root, names = name.partition(".")[0], files.namespace(module).copy()
        if root in _LEFT_OUT or root in sys.stdlib_module_names or "._" in f".{name}":
            continue
        if names.get("__name__") != name or files.is_own(name):
            continue
        found: dict[tuple[str, ...], Any] = {(key,): value for key, value in _public(names)}
        for key, value in names.items():
            if type(value) is types.FunctionType and value.__module__ == "__main__":
                patches.append(Setting(Address(name, (key,)), value, False))
            elif name in reach.libraries and _is_used_class(key, value, reach):
                found.update({(key, own): switch for own, switch in _public(vars(value))})
        if found:
            attributes[name] = pickle.dumps(found)
    configurations = [name for name in _CONFIGURATIONS if name in sys.modules]
    return Switches(attributes, {name: _options_of(name) for name in configurations}), patches


def _is_used_class(name: str, value: Any, reach: Reach) -> bool:
    is_class = issubclass(type(value), type)
    return is_class and (name in reach.names or any(value is k for k in reach.library_classes))


def _public(names: Any) -> Iterator[tuple[str, Any]]:
    for name, value in list(names.items()):
        if _is_switch(value) and type(name) is str and name[:1] != "_":
            yield name, value


def _is_switch(value: Any) -> bool:
    if (kind := type(value)) in (str, bytes):
        return len(value) <= _LONGEST_TEXT
    if kind is tuple:
        return len(value) <= 8 and ATOMS.issuperset(map(type, value))
    return kind in ATOMS or (kind is type and value in _ALIASED)


def _options_of(name: str) -> dict[Any, bytes]:
    """Nothing for another version of the library, or for a module of the user's by its name."""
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
                    for key, value in pickle.loads(data).items():
                        _switch(Address(name, key), value)
                _configure(name, self._options.pop(name, {}))

    def apply_to_thread(self) -> None:
        for name in sys.modules.keys() & _PER_THREAD:
            _configure(name, self._shipped.options.get(name, {}))


def _switch(address: Address, value: Any) -> None:
    own, name = address.get(), address.names[-1]
    if _is_switch(own) and (type(own), own) != (type(value), value):
        is_meant = not (
            _OF_THE_PROCESS.search(name)
            or is_of_this_process(name, value)
            or is_done_flag(address, value)
        )
    else:
        is_meant = value in _ALIASED and name not in files.namespace(address.owner())
    if is_meant:
        with contextlib.suppress(AttributeError, TypeError):
            setattr(address.owner(), name, value)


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
