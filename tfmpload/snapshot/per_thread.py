"""Context variables and `threading.local` objects, which hold other values on each thread.

Every thread that loads gets the script's settings in them. What the loading code only caches there,
such as a connection, stays behind. `settings_in` tells the two apart by who assigns them.
"""

from __future__ import annotations

import ast
import contextvars
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle

from tfmpload.snapshot import syntax

VALUE = "get()"  # The name that a context variable's value has among `entries`.

_given: dict[tuple[int, str], tuple[Any, Any]] = {}


def is_holder(value: Any) -> bool:
    return issubclass(type(value), (threading.local, contextvars.ContextVar))


def entries(holder: Any) -> dict[str, Any]:
    """What this thread has set in it."""
    if type(holder) is not contextvars.ContextVar:
        return dict(threading.local.__getattribute__(holder, "__dict__"))
    context = contextvars.copy_context()
    return {VALUE: context[holder]} if holder in context else {}


def set_here(holder: Any, name: str, value: Any) -> None:
    if type(holder) is contextvars.ContextVar:
        holder.set(value)
    else:
        threading.local.__setattr__(holder, name, value)


def share(holder: Any, names: list[str]) -> None:
    """In a worker. Threads that begin later get what this one has under these names."""
    for name, value in entries(holder).items():
        if name in names:
            _given[id(holder), name] = holder, value


def apply_to_thread() -> None:
    for (_, name), (holder, value) in list(_given.items()):
        set_here(holder, name, value)


class _Assignment(NamedTuple):
    """A place in a text that sets an attribute, or a context variable."""

    function: str  # Empty outside of one.
    target: str  # The last name of what it is set in.
    name: str  # Empty if it is computed.
    value: ast.AST
    uses_argument: bool

    def may_give(self, value: Any) -> bool:
        given = self.value.value if isinstance(self.value, ast.Constant) else value
        return given is value or (type(given) is type(value) and given == value)


def settings_in(
    found: dict[str, Any], kind: type, variable: str, texts: list[bytes], loading: set[str]
) -> dict[str, Any]:
    """Those of a holder's `entries` that the script has set, and the loading code has not cached.

    Args:
        kind, variable: The holder's class, and its name in the code.
        texts: Of the script, and of the user's modules.
        loading: The names of the functions that the loading code calls.
    """
    is_subclass = kind not in (threading.local, contextvars.ContextVar)

    def is_into_holder(each: _Assignment) -> bool:
        if each.target == "self":
            return is_subclass and hasattr(kind, each.function)
        return each.target == variable or each.name in found.keys() - {VALUE}  # Through an alias.

    assignments = [each for text in texts for each in _assignments(text) if is_into_holder(each)]
    fills = [
        each
        for each in assignments
        if each.function in loading or (each.function, each.target) == ("__init__", "self")
    ]
    # The loading code may call a setter for its default, and the script for another value.
    called = {name for text in texts for caller, name in _calls(text) if caller not in loading}
    setters = {each.function for each in fills if each.uses_argument and each.function in called}
    # But a function that opens a handle fills a cache, and its other values describe that handle.
    setters -= {
        each.function
        for each in fills
        if each.function in setters and not _can_be_pickled(found.get(each.name))
    }
    by_script = [each for each in assignments if each not in fills or each.function in setters]

    def is_setting(name: str, value: Any) -> bool:
        if any(each.name in (name, "") and each.may_give(value) for each in by_script):
            return True
        return not any(each.name in (name, "") for each in fills)

    return {name: value for name, value in found.items() if is_setting(name, value)}


def _can_be_pickled(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _nodes(text: bytes) -> Iterator[tuple[Any, Any]]:
    """Each node of its syntax, with the innermost function around it, or None."""
    nodes: list[tuple[Any, Any]] = [(node, None) for node in syntax.parsed(text)]
    for node, outer in nodes:
        yield node, outer
        function = node if isinstance(node, syntax.FUNCTIONS) else outer
        nodes += [(child, function) for child in ast.iter_child_nodes(node)]


@functools.lru_cache(maxsize=4096)
def _calls(text: bytes) -> set[tuple[str, str]]:
    """The names of each caller and of what it calls."""
    return {
        (getattr(function, "name", ""), syntax.dotted(node.func)[-1])
        for node, function in _nodes(text)
        if isinstance(node, ast.Call)
    }


@functools.lru_cache(maxsize=4096)
def _assignments(text: bytes) -> list[_Assignment]:
    found = []
    for node, function in _nodes(text):
        for target, name, value in _assigned_by(node):
            signature = ast.walk(function.args) if function else ()
            arguments = {each.arg for each in signature if isinstance(each, ast.arg)} - {"self"}
            uses_argument = any(getattr(each, "id", "") in arguments for each in ast.walk(value))
            place = getattr(function, "name", ""), syntax.dotted(target)[-1]
            found.append(_Assignment(*place, name, value, uses_argument))
    return found


def _assigned_by(node: Any) -> list[tuple[ast.expr, str, ast.AST]]:
    if isinstance(node, ast.Call) and node.args:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "set":
            return [(node.func.value, VALUE, node.args[0])]
        if syntax.dotted(node.func) in [("setattr",), ("vars",)]:
            return [(node.args[0], "", node)]
    if isinstance(node, ast.Attribute) and node.attr == "__dict__":
        return [(node.value, "", node)]
    pairs = syntax.assigned(node)
    return [(to.value, to.attr, value) for to, value in pairs if isinstance(to, ast.Attribute)]
