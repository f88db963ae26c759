"""How much CPU and memory this process may use."""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import psutil

from tfmpload import system
from tfmpload.executor.environment import MALLOC_KEEPS_BYTES

_DESCRIPTORS_PER_WORKER = 4
_ROOT = Path("/")

# Making one costs more than a reading.
_process = functools.lru_cache(maxsize=1024)(psutil.Process)


# For each forked worker, the memory that the system counts as its own, but that it shares.
inherited_bytes: dict[int, int] = {}


def usable_cpus() -> int:
    """The CPUs that affinity and cgroup quotas leave to this process."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cpus = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([cpus, *cpu_quotas()])


def cpu_quotas() -> Iterator[int]:
    """In CPUs, for each cgroup that has one. All of its processes share it."""
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0] > 0:
            yield math.ceil(quota[0] / quota[1])


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    free = (limit - used for limit, used in _memory_limits())
    return max(0, min([psutil.virtual_memory().available, *free]))


def mappable_bytes() -> float:
    return system.mappable_bytes(psutil.Process().memory_info().vms)


def most_workers() -> int:
    """As many as take a quarter of the allowed descriptors."""
    return max(1, system.most_descriptors() // (4 * _DESCRIPTORS_PER_WORKER))


def idle_seconds() -> float:
    """Summed over the cores that this process may run on."""
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        # A container may number its cores anew.
        cores = [cores[i] for i in os.sched_getaffinity(0) if i < len(cores)] or cores
    return sum(core.idle + getattr(core, "iowait", 0.0) for core in cores)


def cpu_seconds(pid: int) -> float:
    """With those of its children that have ended, such as ffmpeg."""
    try:
        return float(sum(_process(pid).cpu_times()[:4]))
    except psutil.Error:
        return 0.0


def private_bytes(pid: int) -> int:
    """Memory that is the process's own. USS would count a slot that only it has touched."""
    return max(0, _unnamed_bytes(pid) - inherited_bytes.get(pid, 0))


def note_copied_pages(pid: int) -> None:
    """Counts what a forked worker has written to as its own. Looking takes milliseconds."""
    words = _text(Path(f"/proc/{pid}/smaps_rollup")).split() if pid in inherited_bytes else []
    if "Private_Dirty:" in words:
        written = int(words[words.index("Private_Dirty:") + 1]) << 10
        inherited_bytes[pid] = min(inherited_bytes[pid], max(0, _unnamed_bytes(pid) - written))


def _unnamed_bytes(pid: int) -> int:
    try:
        memory = _process(pid).memory_info()
    except psutil.Error:
        return 0
    # On Windows, that is the commit charge.
    return int(memory.vms if psutil.WINDOWS else memory.rss - getattr(memory, "shared", 0))


def counts_shared_as_private() -> bool:
    """On macOS and gVisor, `private_bytes` can't tell the two apart."""
    return not psutil.WINDOWS and not getattr(psutil.Process().memory_info(), "shared", 0)


def is_stopped(pid: int | None) -> bool:
    try:
        return pid is not None and psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each cgroup limit, with what counts against it and can't be dropped like a file cache."""
    for folder in _cgroup_folders("memory"):
        for limit_name, used_name, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if limit := _numbers(folder / limit_name):
                words = _text(folder / "memory.stat").split()
                stat = dict(zip(words[::2], words[1::2], strict=False))
                cache = sum(
                    int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")
                )
                yield limit[0], max(0, sum(_numbers(folder / used_name)) - cache)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in version 1 and 2: a limit on any of them binds."""
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _ROOT / "sys/fs/cgroup" / (controllers and controller)
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """The integers in a file; none if it is missing or says "max"."""
    try:
        return [int(word) for word in _text(path).split()]
    except ValueError:
        return []


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


# For batches beyond those that keep the workers busy, and as much again for freed slots.
_SURPLUS_BYTES = 512 << 20
_MOST_SURPLUS_BYTES = 256 << 20  # For one buffer.
_MOST_GROWTH = 1 << 30


class Member(Protocol):
    def shrink(self) -> None:
        """Gives back what it holds beyond its share. Called on any thread."""


class _Budget:
    """Members join and leave on any thread, so each step is one operation on the dict."""

    def __init__(self) -> None:
        self.members: dict[int, weakref.ref[Member]] = {}
        self.nbytes = 0
        self.pid = os.getpid()


_budget = _Budget()


def join_budget(member: Member) -> None:
    global _budget
    if _budget.pid != os.getpid():
        _budget = _Budget()
    others = _budget.members.copy()
    _budget.members[id(member)] = weakref.ref(member)
    _budget.nbytes = available_memory() // 4
    for reference in others.values():
        if (other := reference()) is not None:
            other.shrink()


def leave_budget(member: Member) -> None:
    _budget.members.pop(id(member), None)


def buffer_bytes() -> int:
    """The most that one buffer holds, whatever its `capacity`."""
    return _budget.nbytes // max(len(_budget.members), 1)


def surplus_bytes() -> int:
    """What one buffer may spend on loading further ahead than it needs to."""
    share = _SURPLUS_BYTES // max(len(_budget.members), 1)
    return min(share, _MOST_SURPLUS_BYTES, buffer_bytes())


def growth_limit(memory: int, workers: int) -> int:
    """How much a worker may grow: 1 GiB, or less where all together would take over a quarter.

    Memory that malloc has been told to keep is no leak, so the limit stays well above that.
    """
    setting = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    kept = int(setting) if setting.isdecimal() else MALLOC_KEEPS_BYTES
    return max(min(_MOST_GROWTH, memory // (4 * workers)), kept + MALLOC_KEEPS_BYTES // 2)
