"""Says what tfmpload can't make exact."""

from __future__ import annotations

import logging

logger = logging.getLogger("tfmpload")


class Notices:
    """Logs each text once. The parent does the same with what several workers log."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("%s", text)
