"""Why a row has no result, in a form that always gets from a worker to the parent."""

from __future__ import annotations

import contextlib
import os
import pickle
import reprlib
import sys
import time
import traceback
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from tfmpload.errors import (
    SampleError,
    SampleTimeout,
    safe_traceback,
    without_secrets,
)
from tfmpload.executor.protocol import WorkerContext
from tfmpload.system import effects

_ITEM_BYTES = 1 << 20


class Failure(NamedTuple):
    """A worker sends only text and bytes, because an exception may not survive pickling."""

    summary: str  # Goes on from "sample 3 ...".
    traceback: str = ""
    item_text: str = ""
    item: bytes | None = None
    timed_out: bool = False
    is_fatal: bool = False  # It is not about this sample, so `on_error` must not go on.
    cause: BaseException | None = None  # Only where it needs no pickling, for a debugger.

    @classmethod
    def of(cls, error: BaseException, context: WorkerContext, *item: Any) -> Failure:
        if os.getpid() != context.pid:
            end_forked_child(error)
        if context.in_caller and isinstance(error, KeyboardInterrupt):
            raise error
        (shortener := _ShortRepr()).repr(item)
        own, whole, has_secret = safe_traceback(error, shortener.whole_texts)
        cause = error if context.in_caller and not has_secret else None
        failure = cls(f"raised {own}", whole, cause=cause)
        return failure.about(*item) if item else failure

    def about(self, item: Any) -> Failure:
        try:
            data = cloudpickle.dumps(item) if getattr(item, "nbytes", 0) < _ITEM_BYTES else None
        except Exception:
            data = None
        small = data is not None and len(data) < _ITEM_BYTES
        return self._replace(item_text=short_repr(item), item=data if small else None)

    def to_error(self, name: str, index: Any, epoch: int | None, *item: Any) -> SampleError:
        """`item`, if given, is the parent's own copy, which beats the one that was sent."""
        text = short_repr(*item) if item else self.item_text
        message = f"{name} ({text}) {self.summary}" if text else f"{name} {self.summary}"
        kind = SampleTimeout if self.timed_out else SampleError
        error = kind(message, index, item[0] if item else self._sent_item(), epoch, self.traceback)
        error.__cause__ = self.cause
        return error

    def _sent_item(self) -> Any:
        try:
            return None if self.item is None else pickle.loads(self.item)
        except Exception:
            return None


class _ShortRepr(reprlib.Repr):
    """It hides secrets before it shortens a text, as a URL with a gap can't be recognised."""

    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 300
        self.whole_texts: list[str] = []

    def repr_str(self, text: str, level: int) -> str:
        self.whole_texts.append(text)
        return super().repr_str(without_secrets(text), level)

    def repr_instance(self, value: Any, level: int) -> str:
        try:
            self.whole_texts.append(text := repr(value))
        except Exception:
            return f"<{type(value).__name__}>"
        text, half = without_secrets(text), self.maxother // 2
        return text if len(text) <= self.maxother else f"{text[: half - 2]}...{text[1 - half :]}"

    def repr_ndarray(self, array: Any, level: int) -> str:
        if array.size <= 8:
            return self.repr_instance(array, level)
        return f"<{array.dtype} array of shape {array.shape}>"


def short_repr(value: Any) -> str:
    return " ".join(line.strip() for line in _ShortRepr().repr(value).splitlines())


# This process's id. A fork keeps it current, which spares each sample a system call.
own_pid = [os.getpid()]
effects.at_fork(after_in_child=lambda: own_pid.__setitem__(0, os.getpid()))


def end_forked_child(error: BaseException | None = None) -> NoReturn:
    """Ends a child that the user's code has forked, and that has come back out of that code.

    It shares the worker's memory, and would go on to write into batches.
    """
    code = error.code if isinstance(error, SystemExit) else int(error is not None)
    with contextlib.suppress(Exception):
        if error is not None and not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
    os._exit(code if isinstance(code, int) else int(code is not None))


@dataclass(frozen=True)
class ErrorPolicy:
    retries: int = 0
    on_error: str = "raise"
    max_errors: int = 100
    allows_none: bool = False  # For an optional input. Otherwise None makes a sample bad.


class BadSample(NamedTuple):
    """A sample that was replaced or dropped."""

    key: tuple[Any, ...]  # The same whenever this sample is read at this place of this epoch.
    error: SampleError
    nbytes: int  # What the error keeps alive, roughly.

    @classmethod
    def of(cls, key: tuple[Any, ...], error: SampleError, failure: Failure) -> BadSample:
        return cls(key, error, len(failure.item or b"") + len(failure.traceback))

    def too_many(self, max_errors: int, epoch: int) -> SampleError:
        return self.error.with_note(
            f"That is more than max_errors={max_errors} bad samples in epoch "
            f"{epoch}. The earlier ones are in loader.errors."
        )


_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10.0


def pause_before_retry(earlier: int) -> None:
    time.sleep(min(_FIRST_PAUSE_SECONDS * 2 ** min(earlier, 9), _LONGEST_PAUSE_SECONDS))
