"""Helpers for tests of bare loaders. Workers import this module, so it stays light."""

import contextlib
import dataclasses
import json
import os
import time
from pathlib import Path

import numpy as np
import psutil

import tfmpload
from tfmpload import system

TESTS = Path(__file__).resolve().parent
ROOT, FIXTURES = TESTS.parent, TESTS / "fixtures"


def environment(**variables):
    """For a Python that must import this checkout."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": search_path, **variables}


def leaves(batch):
    if isinstance(batch, dict):
        return [leaf for value in batch.values() for leaf in leaves(value)]
    if isinstance(batch, tuple):
        return [leaf for value in batch for leaf in leaves(value)]
    return [batch]


def as_bytes(batches):
    """A stream in a form in which `==` means byte-identical."""
    return [
        [
            (str(leaf.dtype), leaf.shape, leaf.tolist() if leaf.dtype == object else leaf.tobytes())
            for leaf in leaves(batch)
        ]
        for batch in batches
    ]


def in_shared_memory(tensor):
    address = np.asarray(memoryview(tensor)).ctypes.data  # Unlike .numpy(), this makes no copy.
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return permissions.endswith("s")
    return False


def shared_bytes():
    """The memory in the slots of all loaders of this process."""
    files = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "tfmpload-slots" in os.readlink(link):
                files[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(files.values())


def is_idle(loader):
    """Whether its workers have done all that they were given."""
    stats = loader.stats()
    time.sleep(0.15)  # Longer than a message of rows takes.
    later = loader.stats()
    work = [[worker["cpu_seconds"] for worker in each["workers"]] for each in (stats, later)]
    return work[0] == work[1] and stats["buffer_fill"] == later["buffer_fill"] > 0


def one_hot(item):
    return np.eye(64, dtype=np.float32)[item], np.float32([1])


def noisy(item):
    return item, np.random.rand(3)


@dataclasses.dataclass(frozen=True, slots=True)
class Scene:
    image: np.ndarray
    boxes: np.ndarray
    name: str


def scene(item):
    boxes = np.full((item % 4, 4), item, np.float32)
    return Scene(np.full((5, 6, 3), item % 256, np.uint8), boxes, f"n{item}")


def scaled(item):
    return item * tfmpload.sample_info().params.get("scale", 1)


def saved(loader):
    """Its status, as it comes back from a file."""
    return json.loads(json.dumps(loader.get_status()))


def worker_processes(parent=None):
    """Fresh interpreters, and the forks of templates."""
    found = _children_named("worker", psutil.Process(parent))
    for template in template_processes(parent):
        with contextlib.suppress(psutil.Error):
            found += _children_named("template", template)
    return found


def template_processes(parent=None):
    return _children_named("template", psutil.Process(parent))


def _children_named(role, parent):
    found = []
    for child in parent.children():
        try:
            if f"tfmpload {role}" in " ".join(child.cmdline()):
                found.append(child)
        except psutil.Error:
            continue
    return found


def wait_until(condition, seconds=30):
    """For what another process does, where there is no event to wait on."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.005)
    return result


class Log:
    """Lines that any process can append to."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def add(self, line):
        descriptor = system.open_file(self.path, os.O_WRONLY | os.O_APPEND)
        while system.append(descriptor, f"{line}\n".encode()) is None:  # Windows needs a lock.
            pass
        os.close(descriptor)

    def lines(self):
        return self.path.read_text("utf-8").splitlines()

    def numbers(self):
        return [int(line) for line in self.lines()]


def first_time(path):
    """True for exactly one call, in whichever process."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def chi_square_score(counts):
    """How many standard deviations the counts are from being even."""
    counts = np.asarray(counts, float).ravel()
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    return abs(statistic - (len(counts) - 1)) / np.sqrt(2 * (len(counts) - 1))


def private_megabytes(process):
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6
