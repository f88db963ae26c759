"""The options that libraries keep behind functions, such as `np.seterr`, and how to set each."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import cloudpickle

_JAX = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")
_KERAS = ("floatx", "epsilon", "image_data_format")
_DECIMAL = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_MIME_TABLES = ("types_map", "common_types", "encodings_map", "suffix_map")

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


def _decimal_context(decimal: Any) -> Options:
    """Without its flags, which any calculation may set."""
    context = decimal.getcontext()
    return {name: getattr(context, name) for name in _DECIMAL} | {"traps": dict(context.traps)}


@functools.cache
def _stock_mime_tables(mimetypes: Any) -> list[dict[str, str]]:
    stock = mimetypes.MimeTypes(filter(os.path.isfile, mimetypes.knownfiles))
    stock.read_windows_registry()
    return [stock.types_map[True], stock.types_map[False], stock.encodings_map, stock.suffix_map]


def _mime_changes(mimetypes: Any) -> Options:
    """The table, the ending and the type of each changed entry. A removed one has None.

    The tables fill themselves on first use, by any library of the trainer's. That is no change.
    """
    changes: list[tuple[str, str, str | None]] = []
    stocks = _stock_mime_tables(mimetypes) if mimetypes.inited else []
    for name, stock in zip(_MIME_TABLES, stocks, strict=False):
        if (table := getattr(mimetypes, name)) != stock:
            endings = [each for each in stock | table if table.get(each) != stock.get(each)]
            changes += [(name, ending, table.get(ending)) for ending in endings]
    return {"changes": changes}


def _change_mime_types(mimetypes: Any, _: str, changes: list[tuple[str, str, str | None]]) -> None:
    mimetypes.init()  # It undoes earlier changes.
    for name, ending, kind in changes:
        if kind is None:
            getattr(mimetypes, name).pop(ending, None)
        elif name in ("types_map", "common_types"):
            mimetypes.add_type(kind, ending, strict=name == "types_map")
        else:
            getattr(mimetypes, name)[ending] = kind


PER_THREAD = {
    "decimal": _Configuration(_decimal_context, lambda m, k, v: setattr(m.getcontext(), k, v)),
    "numpy": _Configuration(lambda m: m.geterr(), lambda m, k, v: m.seterr(**{k: v})),
    "sklearn": _Configuration(lambda m: m.get_config(), lambda m, k, v: m.set_config(**{k: v})),
    "torch.autograd": _Configuration(
        lambda m: {0: sys.modules["torch"].is_grad_enabled()}, lambda m, _, v: m.set_grad_enabled(v)
    ),
}
LIBRARIES = {
    **PER_THREAD,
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
    "mimetypes": _Configuration(_mime_changes, _change_mime_types),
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


def read(names: Iterable[str]) -> dict[str, Options]:
    """The options of those of the libraries that have been imported.

    One is left out if they can't be read, as in another version, or a user's module of its name.
    """
    found = {}
    for name in filter(sys.modules.__contains__, names):
        with contextlib.suppress(Exception):
            found[name] = LIBRARIES[name].read(sys.modules[name])
    return found


def pickled(names: Iterable[str]) -> dict[str, dict[Any, bytes]]:
    """The same, without the options that can't be pickled."""
    found: dict[str, dict[Any, bytes]] = {}
    for name, options in read(names).items():
        for key, value in options.items():
            with contextlib.suppress(Exception):
                found.setdefault(name, {})[key] = cloudpickle.dumps(value)
    return found


def apply(name: str, wanted: dict[Any, bytes]) -> None:
    """In a worker. Sets those of the library's pickled options that differ from its own."""
    own = pickled([name]).get(name, {})
    for key, data in wanted.items():
        if own.get(key) != data:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The script has been warned when it set them.
                LIBRARIES[name].change(sys.modules[name], key, pickle.loads(data))


def swap_for_thread(wanted: dict[str, Options]) -> dict[str, Options]:
    """Sets options of `PER_THREAD` libraries on this thread. Returns what they were."""
    before = read(wanted)
    for name, options in before.items():
        for key, value in wanted[name].items():
            if options.get(key) != value:
                LIBRARIES[name].change(sys.modules[name], key, value)
    return before
