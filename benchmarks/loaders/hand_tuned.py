"""`numpy_function` with tfmpload's own memory handling written by hand around it.

No setting of any peer aligns batches or reuses their memory, so this is shown apart from them. It
is the bar for what threads can do when `load` releases the GIL.
"""

from benchmarks.loaders.base import Loader, grid
from benchmarks.loaders.numpy_function import open_dataset

_WORKLOADS = ("large", "jpeg")

LOADER = Loader(
    open_dataset,
    best={name: {"calls": 2, "recycle": True, "prefetch": 0} for name in _WORKLOADS},
    candidates={name: grid(calls=[1, 2], recycle=[True], prefetch=[0, 2]) for name in _WORKLOADS},
    is_peer=False,
)
