"""All that differs between operating systems. `posix.py` says what each name does.

A file is a descriptor of `os` on both.
"""

import contextlib
import queue
import sys
from typing import Any

if sys.platform == "win32":
    from tfmpload.system import windows as _own
else:
    from tfmpload.system import posix as _own

# Files.
nameless_file = _own.nameless_file
temporary_file = _own.temporary_file
open_file = _own.open_file
read_at = _own.read_at
read_into = _own.read_into
write_at = _own.write_at
append = _own.append
lock = _own.lock
folder_lock = _own.folder_lock

# Shared memory.
mappable_bytes = _own.mappable_bytes
resize_space = _own.resize_space
map_segment = _own.map_segment
free_pages = _own.free_pages
is_mapped = _own.is_mapped

# The parent's side of workers.
unmet_need = _own.unmet_need
most_descriptors = _own.most_descriptors
Child = _own.Child
Poller = _own.Poller
cause_of_exit = _own.cause_of_exit
ask_for_stack = _own.ask_for_stack

# A worker's side.
become_worker = _own.become_worker
offer_stack = _own.offer_stack
lower_priority = _own.lower_priority


def wait_for_item(items: queue.SimpleQueue[Any]) -> Any:
    """Ctrl-C ends the wait. Under Windows it ends no `get`, nor anywhere one that is beginning."""
    while True:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=0.1)
