"""Finds the variables that code sets on first use, as in `if not ready: set_up()`.

A worker that got the script's `ready = True` would skip a set-up that has never run there.
"""

from __future__ import annotations

import dis
import itertools
import sys
from types import CodeType, FunctionType

from tfmpload.script.walk import codes_in, function_in
from tfmpload.snapshot.values import Setting


def is_flag(value: object) -> bool:
    """Whether it may say that a set-up has run."""
    return type(value) in (bool, int) and value == 1


def is_unset(value: object) -> bool:
    """Whether it may say that a set-up has yet to run."""
    return not value or value == -1


def setters(codes: list[CodeType], name: str) -> list[CodeType]:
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


def guarded_setters(codes: list[CodeType], name: str) -> list[CodeType]:
    """Those setters that test the name first, or that are called by code which tests it."""
    found = setters(codes, name)
    guards = [code for code in codes if found and name in code.co_names and _tests(code, name)]
    return [s for s in found if any(s is guard or s.co_name in guard.co_names for guard in guards)]


def may_fill(codes: list[CodeType], name: str) -> bool:
    """Whether any code that mentions the name adds entries to a dict or list."""
    return any(
        dis.opmap["STORE_SUBSCR"] in code.co_code[::2] or {"append", "setdefault"} & {*names}
        for code in codes
        if name in (names := code.co_names)
    )


def is_set_up_by_library(setting: Setting) -> bool:
    """In a worker. Whether the library sets this switch on first use, along with other work."""
    name, scope = setting.address.names[-1], vars(sys.modules[setting.address.module])
    members = [*scope.values()]
    members += [m for each in members if issubclass(type(each), type) for m in vars(each).values()]
    functions = map(function_in, members)
    own = [f for f in functions if type(f) is FunctionType and f.__globals__ is scope]
    found = guarded_setters([code for f in own for code in codes_in(f.__code__)], name)
    other_names = {other for code in found for other in code.co_names} - {name}
    if setting.role or is_flag(setting.value):
        return bool(other_names)
    # Any other value may be the script's own choice in place of a default, and is needed at once.
    # So it waits only if the set-up also touches private data.
    return any(other[:1] == "_" and not callable(scope.get(other, abs)) for other in other_names)


def _tests(code: CodeType, name: str) -> bool:
    steps = list(dis.get_instructions(code))
    return any(
        step.opname in ("LOAD_GLOBAL", "LOAD_ATTR")
        and step.argval == name
        and any("_IF_" in later.opname for later in steps[place + 1 : place + 4])
        for place, step in enumerate(steps)
    )
