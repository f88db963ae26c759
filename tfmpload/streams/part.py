"""One open part of a stream: its generators, and the way back to an item in it."""

from __future__ import annotations

import contextlib
import itertools
import json
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfmpload.executor.protocol import WorkerContext
from tfmpload.order.items import DRAW, PART, Item
from tfmpload.samples import draws
from tfmpload.script.generators import MOST_LOOKS, Generators
from tfmpload.script.notices import Notices
from tfmpload.sources.content import item_digest

MOST_STATE_CHARACTERS = 2048

BEHIND: Any = object()  # An item that is only read again, on the way to the wanted one.
END: Any = object()

_MOST_BETWEEN_MARKS = 256
_NOT_ITEMS = (str, bytes, Mapping, set, frozenset, type(None))

# An item's number, the JSON of the `state_dict` before it if there is one, and the item's digest.
Mark = tuple[int, "str | None", int]


class Shrunk(Exception):
    """The part ends before the item that is wanted."""


class OpenPart:
    """Gives the items from number `wanted` on. `mark` is the latest one before that, if any.

    The generators are seeded once, and then carried from block to block. So `read` draws as if
    nothing ran in between. `seeding` is the seed, the part as an item, and the epoch.
    """

    def __init__(
        self,
        read: Callable[[], Any],
        seeding: tuple[int, Item, int],
        generators: Generators | None,
        notices: Notices,
        wanted: int,
        mark: Mark | None,
    ) -> None:
        self.number = 0  # Of the item that the iterator gives next.
        self.mark = mark
        self._read, self._seeding, self._generators = read, seeding, generators
        self._wanted, self._looks, self._notices = wanted, MOST_LOOKS, notices
        self._items: Iterator[Any] | None = None
        self._stateful: list[Any] = []
        self._next_mark = 0
        self._draws_at_start: object = None
        self._restore: Callable[[], None] | None = None

    def next(self, context: WorkerContext) -> Any:
        """An item, `BEHIND` or `END`."""
        if self._items is None:
            self._items = self._start()
        items, number = self._items, self.number
        is_marked = number >= self._next_mark
        state = self._state() if is_marked and number else None
        item = next(items, END)
        if self._generators and self._generators.missed_some(context.rest) and self._looks:
            self._items, self.number, self._looks = None, 0, self._looks - 1
            return BEHIND
        if item is END:
            if number < self._wanted:
                raise Shrunk(f"found only {number} items, where {self._wanted} had been counted.")
            return END
        self.number = number + 1
        if is_marked:
            self._note(number, state, item)
        if number < self._wanted:
            return BEHIND
        self._wanted = number + 1
        return item

    def pause(self) -> None:
        if self._generators is not None and self._items is not None:
            # Threads share the global generators, and `Generators` warns of a draw from those.
            self._restore = None if draws.has_several_threads() else self._generators.saved()
            self._own = draws.leave()

    def resume(self) -> None:
        if self._generators is not None and self._items is not None:
            self._seed()
            draws.come_back(self._own)
            if self._restore is not None:
                self._restore()

    def _start(self) -> Iterator[Any]:
        """Seeks if it can. The item that comes then must be the one that was marked."""
        self.number = self._next_mark = 0
        if self.mark is not None and (state := self.mark[1]) is not None:
            with contextlib.suppress(Exception):
                items = self._opened(json.loads(state))
                if item_digest(first := next(items)) == self.mark[2]:
                    self.number, self._next_mark = self.mark[0], _after(self.mark[0])
                    return itertools.chain([first], items)
            self._notices.say(
                "A part of the stream doesn't go on from where its state_dict() was taken, so it "
                "is read again from its start. That is exact, but slower. Check load_state_dict()."
            )
        return self._opened(None)

    def _opened(self, states: list[Any] | None) -> Iterator[Any]:
        self._seed()
        if isinstance(iterable := self._read(), _NOT_ITEMS):
            raise TypeError(
                f"read() must yield items, or return a list of them, not {iterable!r:.60}."
            )
        self._stateful = [iterable] if _has_state(iterable) else []
        if states and self._stateful:
            iterable.load_state_dict(states[0])
        items: Any = iter(iterable)
        if items is not iterable and _has_state(items):
            self._stateful.append(items)
            if states:
                items.load_state_dict(states[-1])
        self._draws_at_start = self._draws() if self._stateful else None
        return items  # type: ignore[no-any-return]

    def _seed(self) -> None:
        if self._generators is not None:
            seed, item, epoch = self._seeding
            self._generators.enter(draws.draws_for(seed, "read"), item[DRAW], item, epoch)

    def _draws(self) -> object:
        if self._generators is None:
            return None
        return draws.own_draws(), draws.has_several_threads() or self._generators.states()

    def _state(self) -> str | None:
        """None from the first draw on, which a seek would not repeat."""
        if not self._stateful or self._draws() != self._draws_at_start:
            self._stateful = []
            return None
        with contextlib.suppress(Exception):
            states = [each.state_dict() for each in self._stateful]
            text = json.dumps(states, separators=(",", ":"), default=operator.index)
            if len(text) <= MOST_STATE_CHARACTERS:
                return text
        self._stateful = []
        self._notices.say(
            f"The stream's state_dict() is not JSON of at most {MOST_STATE_CHARACTERS} characters, "
            "so a resume reads the open parts again from their start. That is exact, but slower."
        )
        return None

    def _note(self, number: int, state: str | None, item: Any) -> None:
        self._next_mark = _after(number) if self._stateful else sys.maxsize
        if number and state is None:
            return
        digest, known = item_digest(item), self.mark
        if known is not None and known[0] == number and known[2] != digest:
            self._notices.say(
                f"Part {self._seeding[1][PART]} of the stream now gives other items than before, "
                "so a resume is not exact. read() must give the same items each time: shuffle "
                "with the loader's shuffle=True, and draw from np.random or tfmpload.rng()."
            )
        if known is None or known[0] <= number:
            self.mark = number, state, digest


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _after(number: int) -> int:
    """Where the next mark is. A seek then reads again at most a thirtieth of what it passes."""
    return number + min(max(number // 32, 1), _MOST_BETWEEN_MARKS)
