"""The checkpoint of several processes: one whole file in each folder, with the state of all.

So any one file is enough to resume from, under any number of processes.
"""

from __future__ import annotations

import contextlib
import re
import secrets
from typing import Any

import numpy as np
import xxhash

from tfmpload.adapters.keras.checkpoint import archive
from tfmpload.adapters.keras.checkpoint.archive import Encoded, State
from tfmpload.adapters.keras.checkpoint.folders import Folder
from tfmpload.adapters.keras.checkpoint.store import Store
from tfmpload.adapters.keras.distributed.processes import Processes

_MARKER = re.compile(r"process-[0-9a-f]{32}\.txt")


def is_writer(folder: Folder, processes: Processes) -> bool:
    """Whether this is the first of the processes that have this folder.

    Its path doesn't tell, as each host may have its own disk. So each leaves a file for a moment.
    """
    if processes.count == 1:
        return True
    names = processes.gather(
        "the start of CheckpointCallback", f"process-{secrets.token_hex(16)}.txt"
    )
    own = names[processes.index]

    def mark() -> None:
        folder.prepare()
        folder.put(own, b"A tfmpload job is starting.\n")

    try:
        processes.together("marking the folder", mark)
        found = processes.together("listing the folder", folder.names)
    finally:
        with contextlib.suppress(Exception):
            folder.remove(own)
    return next((name for name in names if name in found), own) == own


def newest(store: Store | None, processes: Processes) -> tuple[str, State] | None:
    """The checkpoint that has come furthest in any folder, as this process is to take it."""

    def find() -> tuple[str, State] | None:
        if store is None:
            return None
        for name in filter(_MARKER.fullmatch, store.folder.names()):  # A killed job leaves them.
            with contextlib.suppress(OSError):
                store.folder.remove(name)
        return store.newest()

    found = processes.together("reading the checkpoint", find)
    own = tuple(found[1][key] for key in ("total_steps", "epoch", "step")) if found else ()
    if not (furthest := max(all_found := processes.gather("the newest checkpoint", own))):
        return None
    found = processes.broadcast("the checkpoint", found, all_found.index(furthest))
    return found and (found[0], _own_state(found[1], processes))


def encode(state: State, processes: Processes) -> Encoded:
    """An array that several processes have is neither sent nor written twice."""
    own = archive.encode(state)
    if processes.count == 1:
        return own
    arrays = dict(zip(digests := list(map(_digest, own.arrays)), own.arrays, strict=True))
    texts, listed = zip(*processes.gather("a save", (own.index_text, digests)), strict=True)
    rare = set(digests).difference(set(digests).intersection(*listed), *listed[: processes.index])
    for sent in processes.gather("the arrays of a save", {each: arrays[each] for each in rare}):
        arrays |= sent
    numbers = {digest: number for number, digest in enumerate(arrays)}
    renumbering = [[numbers[digest] for digest in each] for each in listed]
    return Encoded(archive.joined_index(texts, renumbering), list(arrays.values()))


def _digest(array: Any) -> bytes:
    digest = xxhash.xxh3_128(f"{array.dtype} {array.shape}".encode())
    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()


def _own_state(saved: State, processes: Processes) -> State:
    states: list[State] = [saved, *(saved | each for each in saved.get("other_processes", ()))]
    # A further process keeps its own generators, or it would draw what another does.
    is_new = processes.index >= len(states)
    own: State = saved | {"backend_random": None} if is_new else dict(states[processes.index])
    if len(states) != processes.count and processes.has_global_batch:
        own["metrics"] = saved["metrics"]
    elif len(states) != processes.count:
        # Keras adds up the metrics of the processes, so the first takes over all that is counted.
        own["metrics"] = [
            entries[0] | {"value": sum(each["value"] for each in entries) * (not processes.index)}
            for entries in zip(*[each["metrics"] for each in states], strict=False)
        ]
    loaders = [[each["loaders"]["training"], *each["loaders"]["others"]] for each in (own, *states)]
    training, *others = map(_of_all_shards, zip(*loaders, strict=False))
    return own | {"loaders": own["loaders"] | {"training": training, "others": others}}


def _of_all_shards(statuses: tuple[State, ...]) -> Any:
    """Each shard of an endless source has its own status. Otherwise the first one is enough."""
    by_shard: dict[Any, State] = {}
    for status in statuses:
        by_shard.setdefault(str(status.get("shard")), status)
    return list(by_shard.values()) if len(by_shard) > 1 else statuses[0]
