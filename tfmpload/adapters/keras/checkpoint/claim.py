"""Keeps a second job out of a folder that has no locks, by a file that the first keeps rewriting.

A newcomer watches whether that file changes. So the clocks of two hosts need not agree.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import secrets
import threading
import time

from tfmpload.adapters.keras.checkpoint.folders import Folder
from tfmpload.errors import Error
from tfmpload.script.notices import logger

RENEWAL_SECONDS = 3.0
LIFE_SECONDS = 30.0  # Of a claim that is not renewed.

_NAME = re.compile(r"claim-[0-9a-f]{32}\.txt")


class InUse(Error):
    def __init__(self, folder: Folder, sign: str) -> None:
        super().__init__(
            f"Another job uses {folder}: {sign}. Give each run a directory of its own."
        )


class Claim:
    """Raises `InUse` if a job that lives has the folder. It waits for a dead one's claim to end."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._name = folder, f"claim-{secrets.token_hex(16)}.txt"
        self._renewals = itertools.count()
        self._released = threading.Event()
        self._ended: set[str] = set()
        while not self._take():  # Another job has begun at the same moment. One will be first.
            time.sleep(secrets.SystemRandom().uniform(0, RENEWAL_SECONDS / 10))
        self._thread = threading.Thread(target=self._keep, name="tfmpload-claim", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join(RENEWAL_SECONDS)
        self._remove(self._name)

    def _take(self) -> bool:
        self._wait_for_others()
        try:
            self._renew()
            if not self._others():
                return True
        except BaseException:
            self._remove(self._name)
            raise
        self._remove(self._name)
        return False

    def _wait_for_others(self) -> None:
        watched, deadline = self._others(), time.monotonic() + LIFE_SECONDS
        if watched:
            text = "%s is claimed by another job. Waiting up to %g seconds to see whether it lives."
            logger.warning(text, self._folder, LIFE_SECONDS)
        while watched and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 6)
            # Some stores show no file while it is being rewritten, so look twice.
            now = self._others() or self._others()
            if any(watched.get(name, text) != text for name, text in now.items()):
                raise InUse(self._folder, "it keeps renewing its claim")
            watched = {name: text for name, text in watched.items() if name in now}
        for name in watched:
            self._ended.add(name)
            self._remove(name)

    def _others(self) -> dict[str, bytes]:
        found = {}
        for name in set(filter(_NAME.fullmatch, self._folder.names())) - {self._name, *self._ended}:
            with contextlib.suppress(FileNotFoundError):
                found[name] = self._folder.ends(name, 64)[0]
        return found

    def _renew(self) -> None:
        self._folder.put(self._name, b"A tfmpload job is running. %12d\n" % next(self._renewals))

    def _keep(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # The next save tells of a store that is down.
                self._renew()

    def _remove(self, name: str) -> None:
        with contextlib.suppress(Exception):  # It ends by itself.
            self._folder.remove(name)
