"""Values that are valid in one process only: its pid, a descriptor, a pointer or a device.

Such a value looks like any number or string. Its role says what it could be, by asking the system.
A worker keeps its own value if that has the same role there, and is no constant of its module.
"""

from __future__ import annotations

import ast
import itertools
import os
import re
import stat
from typing import Any

from tfmpload import system
from tfmpload.snapshot import syntax

_HIGH_ADDRESS = 1 << 32  # A higher number is hardly ever a mapped address by chance.
_DEVICE = re.compile(r"/?(device:)?(?:(cpu)|cuda|mps|xpu|gpu)(:\d+)?", re.IGNORECASE)
_ASKS_FOR_ACCELERATOR = re.compile(r"\.(cuda|mps|xpu)\.|_devices\(|gpu_available\(|VISIBLE_DEVICES")


def role_of(value: Any) -> str:
    """One of "pid", "address", "descriptor <kind of file>", "accelerator" and "cpu", or else ""."""
    kind = type(value)
    if kind is str or (kind.__module__, kind.__name__) == ("torch", "device"):
        found = _DEVICE.fullmatch(str(value))
        return "" if found is None else "cpu" if found[2] else "accelerator"
    if kind is not int or not 2 < value < 1 << 63:
        return ""
    if value == os.getpid():
        return "pid"
    if value >= 1 << 16:
        return "address" if system.is_mapped(value) else ""
    try:
        return f"descriptor {stat.S_IFMT(os.fstat(value).st_mode)}"
    except OSError:
        return ""


def is_surely_pointer(role: str, value: Any) -> bool:
    return role == "address" and value >= _HIGH_ADDRESS


def is_pointer(address: int, text: bytes, name: str) -> bool:
    """A low address counts only if the module's text computes it, and can call C."""
    if address >= _HIGH_ADDRESS:
        return True
    packages = {full.partition(".")[0] for full, _ in syntax.imports(text)}
    return bool(packages & {"ctypes", "cffi"}) and _is_computed(text, name)


def is_counterpart(own: Any, role: str, text: bytes, name: str) -> bool:
    """Whether a worker's own value is for it what the script's value of this role is there."""
    if role == "cpu" or role_of(own) != ("cpu" if role == "accelerator" else role):
        return False
    return role == "pid" or is_surely_pointer(role, own) or _is_computed(text, name)


def asks_for_accelerator(text: bytes, name: str) -> bool:
    """Whether the name's value comes from asking a framework if there is a GPU."""
    names = [name] if _ASKS_FOR_ACCELERATOR.search(text.decode(errors="replace")) else []
    for each in names:
        for source in _sources(text, each):
            if _ASKS_FOR_ACCELERATOR.search(ast.unparse(source)):
                return True
            names += {n.id for n in ast.walk(source) if isinstance(n, ast.Name)}.difference(names)
    return False


def _is_computed(text: bytes, name: str) -> bool:
    """False if the text gives that name only constants and arguments, under no condition."""
    sources = _sources(text, name)
    nodes = itertools.chain(*map(ast.walk, sources))
    return not sources or any(isinstance(n, (ast.Call, ast.Attribute, ast.IfExp)) for n in nodes)


def _sources(text: bytes, name: str) -> list[ast.AST]:
    """What is assigned to the name, the conditions for that, and a function of that name."""

    def values_in(node: ast.stmt) -> list[ast.AST]:
        return [value for to, value in syntax.assigned(node) if syntax.dotted(to)[-1] == name]

    found: list[ast.AST] = []
    for node in syntax.statements(text):
        found += values_in(node)
        if isinstance(node, ast.If) and any(map(values_in, [*node.body, *node.orelse])):
            found.append(node.test)
        elif isinstance(node, ast.FunctionDef) and node.name == name:
            found.append(node)
    return found
