"""The parent's side of a call, from its item until its result is handed over."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tfmpload.calls.job import CallRequest, InSlot, Plain, Result, is_atom, untransferable
from tfmpload.errors import SampleError
from tfmpload.executor.buffer import Allocate, Size, Work, task_ids
from tfmpload.executor.failure import Failure, short_repr
from tfmpload.executor.inline import CallerContext
from tfmpload.executor.protocol import Slot, Task
from tfmpload.snapshot.payload import LARGE_BYTES, Payload
from tfmpload.snapshot.pickling import pack
from tfmpload.sources.columns import is_plain

_MEMORY = 0.9  # How much of one large call is still expected of the next.


@dataclass
class Round:
    """What the calls of one `map` have in common."""

    number: int
    source: Any = None  # If there is one, the items are indices into it.
    call_bytes: float | None = None


class Call(Work):
    def __init__(self, round_: Round, place: int, item: Any) -> None:
        super().__init__(1)
        self._round, self._place, self._item = round_, place, item
        self._sent: Plain | Payload | InSlot = Plain(item)
        self._slot: Slot | None = None
        self._item_bytes = 0
        self._result: Result | None = None

    @property
    def is_ready(self) -> bool:
        return self._result is not None

    @property
    def typical(self) -> Size:
        return Size(1, 1, True, self.nbytes)

    @property
    def nbytes(self) -> int | None:
        seen = self._round.call_bytes
        return None if seen is None else max(int(seen), self._item_bytes)

    def name(self, row: int) -> str:
        return self._label + "".join(f" ({short_repr(item)})" for item in self._own_copy())

    def pack_item(self, allocate: Allocate) -> None:
        """Takes a snapshot of the item for the workers: its owner may go on to change it."""
        if is_atom(self._item):
            return
        try:
            payload = pack(self._item, "The item")
        except TypeError as error:
            self.waiting = []
            self.fail(
                0, untransferable("can't be pickled", error.__cause__ or error, CallerContext())
            )
            return
        self._item_bytes = nbytes = payload.nbytes
        # Slots are reused by size, so there should be few sizes.
        self._slot = slot = allocate(1 << nbytes.bit_length()) if nbytes >= LARGE_BYTES else None
        self._sent = InSlot(slot.address, payload.write_to(slot.memory)) if slot else payload.copy()

    def task_for(self, rows: list[int], allocate: Allocate) -> Task:
        return Task(next(task_ids), rows, CallRequest(self._round.number, self._place, self._sent))

    def accept(self, rows: list[int], result: Result) -> None:
        self._result, self._slot = result, None
        nbytes = result.nbytes if isinstance(result, Payload) else 0
        earlier = _MEMORY * (self._round.call_bytes or 0)
        self._round.call_bytes = max(nbytes + self._item_bytes, earlier)

    def fail(self, row: int, failure: Failure) -> None:
        self._result = failure

    def finish(self) -> Plain | SampleError:
        """For a call that is done. A result may itself be an error, hence the wrapping."""
        result = self._result
        assert result is not None
        if isinstance(result, Payload):
            try:
                result = Plain(result.open())
            except Exception as error:
                result = untransferable(
                    "has a result that can't be unpickled", error, CallerContext()
                )
        if isinstance(result, Failure):
            return result.to_error(self._label, self._place, None, *self._own_copy())
        return result

    @property
    def _label(self) -> str:
        return f"{'item' if self._round.source is None else 'sample'} {self._place}"

    def _own_copy(self) -> tuple[Any, ...]:
        source = self._round.source
        if source is None:
            return (self._item,)
        return (source[self._item],) if is_plain(source) else ()
