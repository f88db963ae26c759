"""`make_dataset` and `for_keras` take either a ready `Loader` or the arguments for one."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from tfmpload.loader import Loader

REQUIRED: Any = inspect.Parameter.empty


@contextlib.contextmanager
def loader_from(function: str, source: Any, options: dict[str, Any]) -> Iterator[Loader]:
    """A loader that is made here is closed if the block raises."""
    parameters = inspect.signature(Loader).parameters
    if unknown := options.keys() - parameters.keys():
        raise TypeError(f"{function} got an unexpected keyword argument {min(unknown)!r}.")
    if isinstance(source, Loader):
        if given := [name for name, own in options.items() if _differs(own, parameters[name])]:
            raise TypeError(f"With a ready Loader, pass {', '.join(given)} to the Loader itself.")
        yield source
        return
    if options["batch_size"] is REQUIRED:
        raise TypeError(f"{function} needs batch_size: a number, or None if items are batches.")
    loader = Loader(source, **options)
    try:
        yield loader
    except BaseException:
        loader.close()  # The traceback would keep its workers alive.
        raise


def _differs(value: Any, parameter: inspect.Parameter) -> bool:
    return value is not None if parameter.default is None else bool(value != parameter.default)
