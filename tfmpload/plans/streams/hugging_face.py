"""What is known of a Hugging Face stream's steps. One that is not listed may do anything."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfmpload.checks import is_a
from tfmpload.script.walk import Reach

# They hold no row back, unless they work on batches.
_ROW_BY_ROW = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
}
# They choose rows by their place, so a shuffle before them decides which rows there are.
_SELECTING = {"SkipExamplesIterable", "StepExamplesIterable", "TakeExamplesIterable"}


def is_dataset(value: Any) -> bool:
    return is_a(value, "datasets", "IterableDataset")


def datasets_in(value: Any) -> list[Any]:
    """Those that it is, or can reach."""
    if "datasets" not in sys.modules:
        return []
    return [visit.value for visit in Reach({"value": value}).visits if is_dataset(visit.value)]


def is_row_by_row(dataset: Any, *, allows_batches: bool = False) -> bool:
    """Whether it gives the same rows shard by shard, and after a seek by its `state_dict`."""
    if dataset._distributed or dataset._starting_state_dict:
        return False
    flags = ["with_indices", "drop_last_batch", *["batched"] * (not allows_batches)]
    return all(
        type(step).__name__ in _ROW_BY_ROW and not any(getattr(step, flag, False) for flag in flags)
        for step in _steps(dataset._ex_iterable)
    )


def is_split(dataset: Any) -> bool:
    """Whether its generators may decide which rows belong to it, and not only their order."""
    return bool(dataset._distributed) or any(
        type(step).__name__ in _SELECTING or getattr(step, "with_indices", False)
        for step in _steps(dataset._ex_iterable)
    )


def is_split_by_node(dataset: Any) -> bool:
    return getattr(dataset._distributed, "world_size", 1) > 1


def is_shuffled(dataset: Any) -> bool:
    return any("Shuffled" in type(step).__name__ for step in _steps(dataset._ex_iterable))


def read_shard(dataset: Any, index: int | None) -> Any:
    """None stands for all of them."""
    if index is None:
        return dataset
    if dataset.epoch:  # The user's `set_epoch` has permuted the shards, and `shard` forgets that.
        order = np.random.default_rng(dataset.epoch)
        steps, dataset = dataset._ex_iterable, copy.copy(dataset)
        dataset.__dict__ = {**vars(dataset), "_ex_iterable": steps.shuffle_data_sources(order)}
    return dataset.shard(num_shards=dataset.num_shards, index=index)


def _steps(step: Any) -> Iterator[Any]:
    yield step
    for inner in getattr(step, "ex_iterables", [getattr(step, "ex_iterable", None)]):
        if inner is not None:
            yield from _steps(inner)
