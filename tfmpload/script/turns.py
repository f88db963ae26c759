"""Lets several samples that are loaded at once in a worker share its generators.

The calls of an `async` load take turns, and each finds the generators as it has left them. Threads
can't be made to take turns, so a draw of theirs can only be noticed.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tfmpload.samples.draws import Owner, Sample, current_sample, has_several_threads
from tfmpload.system import effects

T = TypeVar("T")

# Reading all states for each sample would cost many threads a fifth of their rate.
_WATCHED_AT_FIRST, _WATCHED_ONE_IN = 256, 31


class _DrawDetector:
    """Seeding and turns happen under the lock. So any other change of a state is a draw."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._noted: tuple[Owner, list[Any]] | None = None
        self._uses = itertools.count()
        self._has_seen_a_draw = False

    def check(self) -> None:
        """Warns if a generator has moved since `note`."""
        if self._noted is None:
            return
        (owner, states), self._noted = self._noted, None
        pairs = zip(states, owner.states(), strict=False)
        if any(before is not None and before != now for before, now in pairs):
            self._has_seen_a_draw = True
            owner.say(
                "With threads_per_worker above 1, the loading code draws from a generator that its "
                "threads share, such as np.random. An async load has such threads for the source, "
                "and for asyncio.to_thread. So the batches depend on timing, and a resume is not "
                "exact. Draw from tfmpload.rng(), or use more workers in place of threads."
            )

    def note(self, owner: Owner) -> None:
        count = next(self._uses)
        is_due = count < _WATCHED_AT_FIRST or count % _WATCHED_ONE_IN == 0
        if is_due and has_several_threads() and not self._has_seen_a_draw:
            self._noted = owner, owner.states()


_detector = _DrawDetector()
effects.at_fork(after_in_child=lambda: _DrawDetector.__init__(_detector))


def watched(entered: Iterator[T], owner: Owner) -> Iterator[T]:
    """For a thread that seeds the generators as it enters each sample."""
    while True:
        with _detector.lock:
            _detector.check()
            entry = next(entered, None)
            _detector.note(owner)
        if entry is None:
            return
        yield entry


class Turns:
    """One sample's turns at the generators. Make it on the thread that has entered the sample."""

    def __init__(self, sample: Sample) -> None:
        self.is_over = False  # A task that outlives its sample draws as any other code.
        self._sample = sample
        self._has_begun = self._is_running = False
        # With one thread, the sample goes on from what the source may have drawn.
        *_, owner, _ = sample
        self._restore = None if has_several_threads() else owner.saved()

    def take(self, step: Callable[..., T], *arguments: Any) -> T:
        if self.is_over or self._is_running:
            return step(*arguments)
        draws, number, _, _, owner, _ = self._sample
        with _detector.lock:
            _detector.check()
            if not self._has_begun:  # Some generators are each thread's own.
                draws.seed(number, owner)
            if self._restore is not None:
                self._restore()
            self._has_begun = self._is_running = True
            try:
                return step(*arguments)
            finally:
                self._is_running, self._restore = False, None if self.is_over else owner.saved()
                _detector.note(owner)


def in_one_turn(function: Callable[..., T], *arguments: Any) -> T:
    """For a plain function that runs beside the calls of an `async` one."""
    sample = current_sample()
    assert sample is not None
    return Turns(sample).take(function, *arguments)
