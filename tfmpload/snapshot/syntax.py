"""Reads from a module's text what it imports, assigns and deletes."""

from __future__ import annotations

import ast
import functools
import itertools
import re
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@functools.lru_cache(maxsize=2)
def parsed(text: bytes) -> list[ast.stmt]:
    """The statements at its top. Empty for a text that doesn't parse."""
    try:
        return ast.parse(text).body
    except (SyntaxError, ValueError):
        return []


def statements(text: bytes) -> list[ast.stmt]:
    """At any depth."""
    found: list[Any] = list(parsed(text))
    for node in found:
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            found += getattr(node, field, ())
    return found


@functools.lru_cache(maxsize=4096)
def imports(text: bytes) -> list[tuple[str, str]]:
    """For each import: the full name of what it imports, and the name that it is given."""
    found = []
    for node in statements(text):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            dots, base = "." * getattr(node, "level", 0), getattr(node, "module", None)
            for each in node.names:
                full = dots + ".".join(filter(None, [base, each.name]))
                found.append((full, each.asname or each.name))
                if not each.asname and (root := each.name.partition(".")[0]) != each.name:
                    found.append((root, root))
    return found


@functools.lru_cache(maxsize=4096)
def changed_names(text: bytes) -> list[tuple[tuple[str, ...], str]]:
    """Dotted names, each with what the text may do to it: "setattr", "delattr" or "mutate"."""
    found = set()
    for node in statements(text):
        action, targets = "setattr", [target for target, _ in assigned(node)]
        if isinstance(node, ast.Delete):
            action, targets = "delattr", node.targets
        for target in targets:
            found.add((dotted(target), action if isinstance(target, ast.Attribute) else "mutate"))
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if (called := dotted(call.func)) in [("setattr",), ("delattr",)] and call.args[1:]:
                given = getattr(call.args[1], "value", None)
                names = [given] if isinstance(given, str) else _quoted_words(text)
                found.update(((*dotted(call.args[0]), name), called[0]) for name in names)
            else:
                found.add((called[:-1], "mutate"))
    return sorted(each for each in found if len(each[0]) > 1)


@functools.lru_cache(maxsize=4096)
def defined_names(text: bytes) -> list[str]:
    """Those that a module assigns or defines at its top, under no condition."""
    top = parsed(text)
    targets = [target for node in top for target, _ in assigned(node)]
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    return names + [node.name for node in top if isinstance(node, (ast.ClassDef, *FUNCTIONS))]


def assigned(node: Any) -> list[tuple[ast.expr, ast.AST]]:
    """Each target of an assignment with its value, also in `a, b = 1, f()`."""
    if not isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign)) or node.value is None:
        return []
    found: list[tuple[ast.expr, ast.AST]] = []
    for whole in node.targets if isinstance(node, ast.Assign) else [node.target]:
        targets, parts = getattr(whole, "elts", [whole]), getattr(node.value, "elts", [])
        is_paired = targets != [whole] and len(parts) == len(targets)
        found += zip(targets, parts if is_paired else itertools.repeat(node.value), strict=False)
    return found


def dotted(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return (*dotted(node.value), node.attr)
    if isinstance(node, ast.Subscript):
        return dotted(node.value)
    return (getattr(node, "id", ""),)


def _quoted_words(text: bytes) -> list[str]:
    return re.findall(r"""["'](\w+)["']""", text.decode(errors="replace"))
