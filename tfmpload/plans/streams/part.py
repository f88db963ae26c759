"""One open part of a stream: its generators, and the way back to an item in it."""

from __future__ import annotations

import contextlib
import itertools
import json
import operator
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from tfmpload.errors import without_secrets
from tfmpload.executor.protocol import WorkerContext
from tfmpload.plans.streams import hugging_face
from tfmpload.plans.streams.comparing import Leaves, Likeness, digest_of, leaves_of
from tfmpload.plans.streams.opening import OnlyWorker, Opener, Unrepeatable
from tfmpload.samples import draws
from tfmpload.script.generators import MOST_LOOKS
from tfmpload.script.notices import Notices
from tfmpload.sources.content import item_digest

MOST_STATE_CHARACTERS = 2048

BEHIND: Any = object()  # An item that is only read again, on the way to the wanted one.
END: Any = object()

NEW_BITS = (
    "The stream's items hold values that differ each time they are read, such as a time or a "
    "random op's draws. A resume gives the right items, but not the same bits."
)
HOW_TO_REPEAT = (
    "read() must give the same items each time. Leave out a shuffle that has no seed, or that "
    "shuffles a list in place, and pass shuffle=True to the loader."
)

_MODULES = sys.modules
_MOST_BETWEEN_MARKS = 256
_CHECKED_AFTER_A_SEEK = 16  # Items. One alone may match by chance, as a blank line does.

# An item's number, the JSON of a seek to it if there is one, and the item's digest. In a part that
# can't seek, that is a digest of all marked items so far.
SeekPoint = tuple[int, "str | None", int]


class OpenPart:
    """Gives the items from number `wanted` on. `seek_point` is the latest before that, if any.

    The generators are seeded once, and then carried from block to block. So `read` draws as if
    nothing ran in between.
    """

    def __init__(
        self, opener: Opener, notices: Notices, wanted: int, seek_point: SeekPoint | None
    ) -> None:
        self.number = 0  # Of the item that the iterator gives next.
        self.opener, self.seek_point = opener, seek_point
        self._generators, self._seeds = opener.code.generators, opener.code.seeds
        self._wanted, self._looks, self._notices = wanted, MOST_LOOKS, notices
        self._items: Iterator[Any] | None = None
        self._stateful: list[Any] = []
        self._next_mark = 0
        self._plain_until = 0  # The items before this one need nothing but to be counted.
        self._marking: tuple[int, list[Any], int, list[Leaves]] | None = None
        self._chain: int | None = None
        self._unchecked = seek_point
        self._draws_at_start: object = None
        self._user_seeds: dict[int, Any] = {}
        self._restore: Callable[[], None] | None = None

    def next(self, context: WorkerContext) -> Any:
        """An item, `BEHIND` or `END`."""
        if self._items is None:
            self._items = self._start()
        if (number := self.number) < self._plain_until:
            item, states, generators = next(self._items, END), None, self._generators
            if item is not END and (not generators or len(_MODULES) == generators.modules_seen):
                self.number = number + 1
                return item
        else:
            states = self._before_item() if self._stateful else None
            item = next(self._items, END)
        self._wanted, self._plain_until = max(self._wanted, number), 0
        if self._drew_unseeded(context):
            return self._begin_anew()
        if item is END:
            if not number and self.opener.starts_afresh():
                return self._begin_anew()
            if number < self._wanted:
                raise Unrepeatable(
                    f"found only {number} items, where {self._wanted} had been counted. The data "
                    "has changed, or read() is not repeatable."
                )
            return END
        if self._chain is not None and number >= self._next_mark:
            digest = item_digest(item)
            self._chain = zlib.crc32(b"%d" % digest, self._chain) if number else digest
            self._next_mark = _after(number)
            if self.seek_point is None or self.seek_point[0] < number:
                self.seek_point = number, None, self._chain
        if (seek_point := self._unchecked) is not None and seek_point[0] == number:
            self._unchecked = None
            is_chained = number and seek_point[1] is None
            if (self._chain if is_chained else item_digest(item)) != seek_point[2]:
                self._excuse_other_item()
                return self._begin_anew()
        self.number = number + 1
        if self.seek_point is None:
            self.seek_point = number, None, item_digest(item)
        if states is not None:
            self._marking = number, states, item_digest(item), []
        if self._marking is not None:
            self._marking[-1].append(leaves_of(item))
        if number < self._wanted:
            return BEHIND
        self._wanted = number + 1
        if not (self._marking or self._user_seeds or self._unchecked):
            is_marked = self._stateful or self._chain is not None
            self._plain_until = self._next_mark if is_marked else sys.maxsize
        return item

    def pause(self) -> None:
        if self._generators is not None and self._items is not None:
            # Threads share the global generators, and `Generators` warns of a draw from those.
            self._restore = None if draws.has_several_threads() else self._generators.saved()
            self._own = draws.leave()

    def resume(self) -> None:
        if self._generators is not None and self._items is not None:
            self.opener.seed()
            draws.come_back(self._own)
            if self._restore is not None:
                self._restore()
            self._watch_user_seeds()

    def _begin_anew(self) -> Any:
        self._items, self.number = None, 0
        return BEHIND

    def _drew_unseeded(self, context: WorkerContext) -> bool:
        """Whether `read` has drawn from a generator that is seeded only from now on."""
        if self._generators is None:
            return False
        if self._user_seeds and self._seeds and self._seeds.release_moved(self._user_seeds):
            self._generators.expect_more()
            self._generators.missed_some(context.rest)
            return True
        if not self._generators.missed_some(context.rest) or not self._looks:
            return False
        self._looks -= 1
        return True

    def _excuse_other_item(self) -> None:
        """Raises unless the part's items have new bits at each reading."""
        if self.opener.repeats() is not Likeness.OTHER_BITS:
            raise Unrepeatable(
                "found that the part now gives other items than before, so going on would lose "
                f"some and repeat others. If the data has not changed: {HOW_TO_REPEAT}"
            )
        self._notices.say(NEW_BITS)

    def _start(self) -> Iterator[Any]:
        """Seeks if it can. The items that come then must be those that were marked."""
        self.number, self._marking = 0, None
        seek = json.loads(self.seek_point[1]) if self.seek_point and self.seek_point[1] else None
        if self.seek_point is not None and type(seek) is dict:  # A bare list has no check with it.
            with contextlib.suppress(Exception):
                items, found = self._opened(seek["states"]), []
                for item in itertools.islice(items, _CHECKED_AFTER_A_SEEK):
                    found.append(leaves_of(item))
                    self.opener.beat()
                if self._stateful and digest_of(found) == seek["next"]:
                    self.number, self._next_mark = (
                        self.seek_point[0] + len(found),
                        _after(self.seek_point[0]),
                    )
                    return items
            self._notices.say(
                "A part of the stream doesn't go on from where its state_dict() was taken, so it "
                "is read again from its start. That is exact, but slower. Check load_state_dict()."
            )
        return self._opened(None)

    def _opened(self, states: list[Any] | None) -> Iterator[Any]:
        self.opener.seed()
        before = self._seeds.states(()) if self._seeds else {}
        iterable = self.opener.open()
        copied = self.opener.replica.copied if self.opener.replica else set()
        self._user_seeds = {key: state for key, state in before.items() if key not in copied}
        self._stateful = [iterable] if _can_seek(iterable) else []
        if states and self._stateful:
            iterable.load_state_dict(states[0])
        items = self.opener.items_of(iterable)
        own: Any = items.iterator if isinstance(items, OnlyWorker) else items
        if own is not iterable and _can_seek(own):
            self._stateful.append(own)
            if states:
                own.load_state_dict(states[-1])
        self._chain, self._next_mark = (None, 1) if self._stateful else (0, 0)
        self._draws_at_start = self._draws() if self._stateful else None
        return items

    def _watch_user_seeds(self) -> None:
        """With `num_workers=0`, the script may have drawn from them since the last block."""
        if self._user_seeds and self._seeds:
            states = self._seeds.states(())
            self._user_seeds = {key: states[key] for key in self._user_seeds if key in states}

    def _draws(self) -> object:
        if self._generators is None:
            return None
        return draws.own_draws(), draws.has_several_threads() or self._generators.states()

    def _before_item(self) -> list[Any] | None:
        """Ends a seek point that has all its items. Returns the states for a new one, if due."""
        if self._marking is not None and len(self._marking[-1]) == _CHECKED_AFTER_A_SEEK:
            (number, states, digest, items), self._marking = self._marking, None
            is_telling = len({digest_of([each]) for each in items}) > len(items) // 4
            if is_telling and (self.seek_point is None or self.seek_point[0] <= number):
                self.seek_point = (
                    number,
                    _text({"states": states, "next": digest_of(items)}),
                    digest,
                )
        if self.number < self._next_mark:
            return None
        self._next_mark, stateful, self._stateful = _after(self.number), self._stateful, []
        if self._draws() != self._draws_at_start:  # A seek would not repeat those draws.
            return None
        with contextlib.suppress(Exception):
            text = _text([each.state_dict() for each in stateful])
            if len(text) <= MOST_STATE_CHARACTERS and without_secrets(text) == text:
                self._stateful = stateful
                return json.loads(text)  # type: ignore[no-any-return]
        self._notices.say(
            f"The stream's state_dict() is not JSON of at most {MOST_STATE_CHARACTERS} characters, "
            "or holds a URL's password or query. So a resume reads the open parts again from their "
            "start. That is exact, but slower."
        )
        return None


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=operator.index)


def _can_seek(value: Any) -> bool:
    """A Hugging Face stream's state leaves out the rows that a step holds, as in a buffer."""
    if not hasattr(value, "state_dict") or not hasattr(value, "load_state_dict"):
        return False
    return all(map(hugging_face.is_row_by_row, hugging_face.datasets_in(value)))


def _after(number: int) -> int:
    """Where the next seek point is. Statuses hold digests of these items: never change it."""
    return number + min(max(number // 32, _CHECKED_AFTER_A_SEEK), _MOST_BETWEEN_MARKS)
