"""What the parent, a backend and its workers know of each other."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tfmpload.samples.arrays import Array
from tfmpload.script.generators import Generators
from tfmpload.snapshot.payload import Payload

# Stands for a row while a task works on a whole batch at once. `ALL_ROWS - n` is the n-th batch.
ALL_ROWS = -1
REVIEW_SECONDS = 0.1  # How often the parent looks at busy workers that have not spoken.
MESSAGE_SECONDS = 0.11  # Long enough to hide a message's cost, short enough to share out work.

Region = tuple[int, int, int, int]  # A segment's start and size, then a part's offset and size.


@dataclass(frozen=True)
class WorkerOptions:
    """The arguments that say how many workers there are, and how far ahead they run."""

    count: int | None = None
    threads: int = 1
    capacity: int | None = None
    timeout: float | None = None
    backend: str = "processes"


class Slot(NamedTuple):
    """Memory that stays reserved for as long as `memory`, or a view of it, is alive."""

    address: Any  # What `WorkerContext.view` needs to find it.
    memory: Array


class Task(NamedTuple):
    id: int
    rows: list[int]
    body: Any
    in_place: bool = False  # Its arrays go into a slot, so that its result is small.
    alone: bool = False  # Run its rows one by one, so that a crash or a hang can be traced to one.


class Message(NamedTuple):
    """Tasks for one thread of a worker, to be run in order."""

    tasks: list[Task]
    deadline: float  # No row starts after this `time.monotonic()`: it goes to another worker.
    queued: bool  # It waits behind another. If not, its first row ignores the deadline.


class WorkerContext(Protocol):
    """What a job may ask of the thread that runs it."""

    in_caller: bool
    pid: int  # Any other process that runs the job is a child that the user's code has forked.

    def begin(self, task: int, row: int) -> bool:
        """Notes the current row, so that a crash has a name. False: the deadline has passed."""

    def rest(self) -> None:
        """Notes that the time until the next `begin` is nobody's fault."""

    def view(self, address: Any, *, fills: bool = False) -> Array:
        """The memory of a slot. `fills` says that much of it is about to be written."""

    def spread(self, function: Callable[[WorkerContext, slice], Any], count: int) -> list[Any]:
        """Calls the function with a context and each part of `range(count)`, on all threads."""


class Job(Protocol):
    """The code that every worker gets a copy of."""

    parts: dict[str, Any]  # All that it holds of the user's, by the names of their arguments.
    generators: Generators  # From `setup` on.

    def with_source(self, source: Any) -> Job:
        """A copy that reads the same items from elsewhere."""

    def setup(self) -> None: ...

    def run(self, task: Task, context: WorkerContext) -> Iterator[tuple[int, Any]]:
        """Works through the rows in order. Yields how many more are done, and their result.

        A result is on its way before the next row begins. Rows that are left over wait again.
        """


class Ready(NamedTuple):
    worker: int


class Progressed(NamedTuple):
    worker: int
    results: list[tuple[int, int, Any]]  # A task's id, with a pair that `Job.run` has yielded.


class Finished(NamedTuple):
    """A message is over, and all of its results have come."""

    worker: int
    task: int  # Any of the message's.
    seconds: float
    has_tensorflow: bool
    cache_stats: CacheStats | None


class Reported(NamedTuple):
    """See `snapshot/reporting.py`. It comes before the results of the rows that it is about."""

    worker: int
    reports: list[bytes]


class Failed(NamedTuple):
    """The job could not be unpickled or set up."""

    worker: int
    traceback: str


class Died(NamedTuple):
    worker: int
    cause: str  # Such as "signal SIGSEGV" or "exit code 3".
    from_outside: bool  # Killed, and so perhaps through no fault of its own.


class Resigned(NamedTuple):
    """It has ended itself, so that a worker of another kind takes its place. Nothing has failed."""

    worker: int


Event = Ready | Progressed | Finished | Reported | Failed | Died | Resigned


class Activity(NamedTuple):
    """A row that one of a worker's threads is at."""

    task: int
    row: int
    seconds: float | None  # None while it rests.


class Backend(ABC):
    """Starts workers and carries messages. It decides nothing; see `Supervisor` for that.

    The consumer may call `wake`, `allocate`, `update` and `pid`, which never wait on a worker.
    The dispatcher's thread makes all other calls.
    """

    message_seconds = MESSAGE_SECONDS
    shares_memory = False

    @abstractmethod
    def add(self) -> int:
        """Starts a worker and returns its id. `Ready`, `Failed` or its end will follow."""

    @abstractmethod
    def remove(self, worker: int) -> None:
        """Ends a worker, also one that `Died`. It will write nothing more, and cause no event."""

    @abstractmethod
    def send(self, worker: int, message: Message) -> None: ...

    @abstractmethod
    def wait(self, timeout: float | None) -> list[Event]:
        """A result is reported within `REVIEW_SECONDS`, and at once when its message ends."""

    @abstractmethod
    def wake(self) -> None:
        """Makes `wait` return."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Slot | None:
        """Memory that all workers can write to; None if there is none to be had."""

    @abstractmethod
    def keep_spare(self, nbytes: int) -> None:
        """Sets how much freed memory is kept at hand for later results."""

    @abstractmethod
    def update(self, job: Payload) -> bool:
        """Has later messages run a new version of the job. False if that needs new workers."""

    @abstractmethod
    def activities(self, worker: int) -> list[Activity]:
        """What the worker is doing, or was doing when it died."""

    @abstractmethod
    def stack(self, worker: int) -> str:
        """The worker's Python stack, now or when it crashed; empty if it can't be had."""

    @abstractmethod
    def private_bytes(self, worker: int) -> int: ...

    def miscounted_bytes(self) -> int:
        """So much of that may in truth be shared memory."""
        return 0

    @abstractmethod
    def fitting_count(self, worker_bytes: int, grown: int) -> int:
        """How many workers of this size there is room for: one for each CPU, or else `grown`."""

    def most_count(self, worker_bytes: int, count: int) -> int:
        """How far the count may grow past the fitting one, while cores are idle."""
        return 0

    @abstractmethod
    def pid(self, worker: int) -> int | None:
        """Its process id, if it runs on this machine."""

    @abstractmethod
    def close(self) -> None: ...


@dataclass
class CacheStats:
    hits: int = 0
    misses: int = 0
    sizes: dict[str, int] = field(default_factory=dict)  # The bytes of each cache on each machine.

    def add(self, other: CacheStats | None) -> None:
        if other is not None:
            self.hits, self.misses = self.hits + other.hits, self.misses + other.misses
            for name, nbytes in other.sizes.items():
                self.sizes[name] = max(nbytes, self.sizes.get(name, 0))


# Any thread adds to it. Outside a loader nobody drains it, so it is bounded.
_noted: deque[tuple[bool, str, int]] = deque(maxlen=1 << 16)


def note_cache_use(is_hit: bool, cache: str, nbytes: int) -> None:
    _noted.append((is_hit, cache, nbytes))


def drain_cache_stats() -> CacheStats | None:
    """All that has been noted since the last call."""
    if not _noted:
        return None
    cache_stats = CacheStats()
    while True:
        try:
            is_hit, cache, nbytes = _noted.popleft()
        except IndexError:
            return cache_stats
        cache_stats.hits, cache_stats.misses = (
            cache_stats.hits + is_hit,
            cache_stats.misses + (not is_hit),
        )
        cache_stats.sizes[cache] = nbytes
