"""Where loading spends its time: in which of the user's functions, and in which library calls.

Workers trace a few of their ordinary tasks when `check` or `Monitor` asks for that. cProfile would
count its own cost as the code's, and from Python 3.12 on it mixes up the threads.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from time import perf_counter
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tfmpload.chunks.request import Loaded
from tfmpload.script import files

# The user's functions on the stack, and the library call that the innermost is in, if any.
Context = tuple[tuple[str, ...], str]

_OWN_CODE, _OURS, _IMPORT, _TRACING = "", "<tfmpload>", "<import>", "<tracing>"
_MOST_COST = 0.1  # Seconds. Then a trace ends, so that it can't push a sample over its timeout.
# Our functions that call the user's arguments, which may be a library's functions.
_CALLERS = ("samples", "attempt", "flat_sample", "__getitem__")

_thread = threading.local()


class Cost(NamedTuple):
    """A line of a profile."""

    name: str
    seconds: float  # With all that it calls.
    share: float  # Of the time that loading takes.
    is_own: bool  # A function of the user's, and not a library call.


class Profile:
    """The parent's side. The dispatcher adds to it, and any thread may look."""

    def __init__(self) -> None:
        self.is_wanted = False
        self._times, self._wanted_seconds = Counter[Context](), 0.0

    def ask_for(self, seconds: float) -> None:
        """Has tasks traced until they have taken so long in all."""
        self._wanted_seconds = seconds
        self.is_wanted = self._times.copy().total() < seconds

    def add(self, times: Any) -> None:
        self._times.update(times)
        self.ask_for(self._wanted_seconds)

    def costs(self, seconds: float) -> list[Cost]:
        """The user's functions and then the library calls, as parts of so many seconds."""
        times, own, calls = self._times.copy(), Counter[str](), Counter[str]()
        total = sum(time for (users, call), time in times.items() if _is_loading(users, call))
        for (users, call), time in times.items():
            if _is_loading(users, call):
                own.update(dict.fromkeys(users, time / total))
                calls.update({call: time / total} if call not in (_OWN_CODE, _OURS) else {})
        return [
            Cost(name, share * seconds, share, shares is own)
            for shares in (own, calls)
            for name, share in shares.most_common()
        ]

    def slowest(self) -> tuple[str, float, str | None] | None:
        """The user's function that takes longest, without the others of theirs that it calls.

        With it come its share of the workers' time, and the library call that takes most of that.
        """
        pairs = [each for each in self._times.copy().items() if each[0][1] not in _NOT_LOADING]
        by_function: dict[str, Counter[str]] = {}
        for (users, call), time in pairs:
            if users:
                by_function.setdefault(users[-1], Counter())[call] += time
        if not by_function:
            return None
        name, calls = max(by_function.items(), key=lambda pair: pair[1].total())
        [(call, time)] = calls.most_common(1)
        is_one_call = call not in (_OWN_CODE, _OURS) and 2 * time > calls.total()
        return name, calls.total() / sum(time for _, time in pairs), call if is_one_call else None


_NOT_LOADING = (_IMPORT, _TRACING)


def _is_loading(users: tuple[str, ...], call: str) -> bool:
    return call not in _NOT_LOADING and (bool(users) or call != _OURS)


def traced(results: Iterator[tuple[int, Loaded | None]]) -> Iterator[tuple[int, Loaded]]:
    """The worker's side: a job's results, each with the times of the work that has led to it."""
    while True:
        outer, tracer = sys.getprofile(), _Tracer()
        _thread.tracer = tracer
        sys.setprofile(tracer.note)
        try:
            result = next(results, None)
        finally:
            sys.setprofile(outer)
            _thread.tracer = None
        if result is None:
            return
        times = {**tracer.times, ((), _TRACING): tracer.cost}
        yield result[0], (result[1] or Loaded())._replace(profile=times)


def clock() -> float:
    """This thread's time, without what tracing has cost."""
    tracer = getattr(_thread, "tracer", None)
    return perf_counter() - (tracer.cost if tracer else 0.0)


class _Tracer:
    def __init__(self) -> None:
        self.times: dict[Context, float] = {}
        self.cost = 0.0
        self._stack: list[Context] = [((), _OURS)]
        self._names: dict[CodeType, tuple[bool, str]] = {}
        self._since = perf_counter()

    def note(self, frame: FrameType, event: str, function: Any) -> None:
        now, stack = perf_counter(), self._stack
        users, call = context = stack[-1]
        self.times[context] = self.times.get(context, 0.0) + now - self._since
        if event == "call":
            stack.append(context if call == _IMPORT else self._entered(frame, users, call))
        elif event == "c_call":
            stack.append((users, _builtin_name(function)) if call == _OWN_CODE else context)
        elif len(stack) > 1:
            stack.pop()
        if self.cost > _MOST_COST:
            sys.setprofile(None)
        self._since = perf_counter()
        self.cost += self._since - now

    def _entered(self, frame: FrameType, users: tuple[str, ...], call: str) -> Context:
        if (known := self._names.get(frame.f_code)) is None:
            known = self._names[frame.f_code] = _name_of(frame)
        is_own, name = known
        if is_own:
            return (*filter(name.__ne__, users), name) if name else users, _OWN_CODE
        caller = frame.f_back.f_code.co_name if call == _OURS and frame.f_back else None
        is_argument = caller in _CALLERS and name.partition(".")[0] not in sys.stdlib_module_names
        return users, name if call == _OWN_CODE or is_argument or name == _IMPORT else call


def _name_of(frame: FrameType) -> tuple[bool, str]:
    """Whether the code is the user's, and its name. A comprehension of theirs has none."""
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    if module.partition(".")[0] == "tfmpload" or module.startswith("namedtuple_"):
        return False, _OURS
    if code.co_filename.startswith("<frozen importlib"):
        return False, _IMPORT
    if not files.is_own(module):
        return False, f"{module}.{name}"
    if name.endswith(("comp>", "<genexpr>")):
        return True, ""
    return True, f"{name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"


def _builtin_name(function: Any) -> str:
    module = getattr(function, "__module__", None)
    name = getattr(function, "__qualname__", type(function).__name__)
    if str(module).startswith("tfmpload."):
        return _OURS
    return name if module in (None, "builtins") else f"{module}.{name}"
