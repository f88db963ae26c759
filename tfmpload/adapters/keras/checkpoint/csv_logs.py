"""Makes the file of a `CSVLogger` end as that of an unbroken run.

A checkpoint holds the file's text, because a preempted machine may come back with an empty disk.
"""

from __future__ import annotations

import csv
import weakref
from typing import Any

import keras

from tfmpload.adapters.keras import internals

_protected: weakref.WeakSet[Any] = weakref.WeakSet()


def protect(callbacks: list[Any]) -> None:
    """Keeps the loggers from emptying their files before it is known whether `fit` resumes."""
    for each in _loggers(callbacks):
        if not each.append:
            each.append = True
            _protected.add(each)


def end_protection(callbacks: list[Any]) -> None:
    for each in _loggers(callbacks):
        if each in _protected:
            each.append = False
            _protected.discard(each)


def begin_anew(callbacks: list[Any]) -> None:
    for each in _loggers(callbacks):
        if not each.append:
            _go_on_from(each, "")


def read(callbacks: list[Any]) -> list[str]:
    return [_text_of(each) for each in _loggers(callbacks)]


def resume(callbacks: list[Any], texts: list[str], epoch: int, *, trains: bool) -> None:
    """Leaves the rows of the epochs before this one."""
    for number, each in enumerate(_loggers(callbacks)):
        text, saved = _text_of(each), texts[number] if number < len(texts) else None
        if saved is None:  # The logger is new, or the checkpoint of an earlier format.
            lines = text.splitlines(keepends=True)
            later = {str(epoch + count) for count in range(len(lines))} if trains else set()
            while not each.append and lines and _epoch_of(each, lines[-1]) in later:
                lines.pop()
            _go_on_from(each, "".join(lines))
        elif not each.append or saved.startswith(text):
            _go_on_from(each, saved)
        elif trains and text.startswith(saved):  # Other runs may have appended to it as well.
            rows = [_epoch_of(each, line) for line in text[len(saved) :].splitlines()]
            rows = [row for row in rows if row != "epoch"]
            if rows == [str(epoch + count) for count in range(len(rows))]:
                _go_on_from(each, saved)


def _loggers(callbacks: list[Any]) -> list[Any]:
    return [each for each in callbacks if isinstance(each, keras.callbacks.CSVLogger)]


def _epoch_of(logger: Any, line: str) -> str:
    return line.partition(logger.sep)[0].strip()


def _text_of(logger: Any) -> str:
    try:
        with internals.open_file(logger.filename, "rb") as file:
            return str(file.read().decode("utf-8", "surrogateescape"))
    except FileNotFoundError:
        return ""


def _go_on_from(logger: Any, text: str) -> None:
    logger.csv_file.close()
    if _text_of(logger) != text:
        with internals.open_file(logger.filename, "wb") as file:
            file.write(text.encode("utf-8", "surrogateescape"))
    logger.csv_file = internals.open_file(logger.filename, "a")
    logger.append_header = not text
    if text and not logger.append:  # The first epoch has decided the columns.
        logger.keys = next(csv.reader(text.splitlines()[:1], delimiter=logger.sep))[1:]
