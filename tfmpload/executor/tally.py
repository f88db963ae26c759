"""What the caches in one process have counted, on its way to `Loader.stats()`."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field


@dataclass
class Tally:
    hits: int = 0
    misses: int = 0
    sizes: dict[str, int] = field(default_factory=dict)  # The bytes of each cache on each machine.

    def add(self, other: Tally | None) -> None:
        if other is not None:
            self.hits, self.misses = self.hits + other.hits, self.misses + other.misses
            for name, nbytes in other.sizes.items():
                self.sizes[name] = max(nbytes, self.sizes.get(name, 0))


# Any thread adds to it. Outside a loader nobody drains it, so it is bounded.
_noted: deque[tuple[bool, str, int]] = deque(maxlen=1 << 16)


def note(is_hit: bool, cache: str, nbytes: int) -> None:
    _noted.append((is_hit, cache, nbytes))


def drain() -> Tally | None:
    """All that has been noted since the last call."""
    if not _noted:
        return None
    tally = Tally()
    while True:
        try:
            is_hit, cache, nbytes = _noted.popleft()
        except IndexError:
            return tally
        tally.hits, tally.misses = tally.hits + is_hit, tally.misses + (not is_hit)
        tally.sizes[cache] = nbytes
