"""The loaders under test. To add one, write a module with a `LOADER` and name it here."""

from importlib import import_module

from benchmarks.loaders.base import Loader
from benchmarks.workloads import INSTALL_HINT, Unavailable

MODULES = {
    "tfmpload": "ours",
    "from_generator": "generator",
    "numpy_function": "numpy_function",
    "pydataset": "pydataset",
    "torch": "torch_loader",
    "grain": "grain_loader",
    "tensor_slices": "tensor_slices",
    "plain_slices": "plain_slices",
    "hand_tuned": "hand_tuned",
    "tfmpload_ray": "ours_on_ray",
    "ray_data": "ray_data",
}
ON_REQUEST = ("tfmpload_ray", "ray_data")  # Each of their runs starts a cluster.


def import_loader(name: str) -> Loader:
    """Import one loader together with the library that it measures."""
    try:
        return import_module(f"{__name__}.{MODULES[name]}").LOADER
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is missing; {INSTALL_HINT}") from error
