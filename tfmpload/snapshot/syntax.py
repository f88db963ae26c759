"""Reads from a module's text what it imports and assigns, and from code what it sets up."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import re
import types
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ASKS_FOR_ACCELERATOR = re.compile(r"\.(cuda|mps|xpu)\.|_devices\(|gpu_available\(|VISIBLE_DEVICES")


@functools.lru_cache(maxsize=2)
def parsed(text: bytes) -> list[ast.stmt]:
    """The statements at its top. Empty for a text that doesn't parse."""
    try:
        return ast.parse(text).body
    except (SyntaxError, ValueError):
        return []


def _statements(text: bytes) -> list[ast.stmt]:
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
    for node in _statements(text):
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
    for node in _statements(text):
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


def is_computed(text: bytes, name: str) -> bool:
    """False if the text gives that name only constants and arguments, under no condition."""
    sources = _sources(text, name)
    nodes = itertools.chain(*map(ast.walk, sources))
    return not sources or any(isinstance(n, (ast.Call, ast.Attribute, ast.IfExp)) for n in nodes)


def asks_for_accelerator(text: bytes, name: str) -> bool:
    """Whether the name's value comes from asking a framework if there is a GPU."""
    names = [name] if _ASKS_FOR_ACCELERATOR.search(text.decode(errors="replace")) else []
    for each in names:
        for source in _sources(text, each):
            if _ASKS_FOR_ACCELERATOR.search(ast.unparse(source)):
                return True
            names += {n.id for n in ast.walk(source) if isinstance(n, ast.Name)}.difference(names)
    return False


def _sources(text: bytes, name: str) -> list[ast.AST]:
    """What is assigned to the name, the conditions for that, and a function of that name."""

    def values_in(node: ast.stmt) -> list[ast.AST]:
        return [value for target, value in assigned(node) if dotted(target)[-1] == name]

    found: list[ast.AST] = []
    for node in _statements(text):
        found += values_in(node)
        if isinstance(node, ast.If) and any(map(values_in, [*node.body, *node.orelse])):
            found.append(node.test)
        elif isinstance(node, ast.FunctionDef) and node.name == name:
            found.append(node)
    return found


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


def setters(codes: list[types.CodeType], name: str) -> list[types.CodeType]:
    """Those that give a global or attribute of this name a value. Resetting it doesn't count."""
    return [
        code
        for code in codes
        if name in code.co_names
        and any(
            step.opname in ("STORE_GLOBAL", "STORE_ATTR")
            and step.argval == name
            and (before.argval or before.opname not in ("LOAD_CONST", "LOAD_SMALL_INT"))
            for before, step in itertools.pairwise(dis.get_instructions(code))
        )
    ]


def first_use_setters(codes: list[types.CodeType], name: str) -> list[types.CodeType]:
    """Those setters that run depending on the name itself, as in `if not ready: set_up()`."""
    found = setters(codes, name)
    guards = [code for code in codes if found and name in code.co_names and _tests(code, name)]
    return [s for s in found if any(s is guard or s.co_name in guard.co_names for guard in guards)]


def adds_entries(code: types.CodeType) -> bool:
    stores = dis.opmap["STORE_SUBSCR"] in code.co_code[::2]
    return stores or not {"append", "setdefault"}.isdisjoint(code.co_names)


def _tests(code: types.CodeType, name: str) -> bool:
    steps = list(dis.get_instructions(code))
    return any(
        step.opname in ("LOAD_GLOBAL", "LOAD_ATTR")
        and step.argval == name
        and any("_IF_" in later.opname for later in steps[place + 1 : place + 4])
        for place, step in enumerate(steps)
    )
