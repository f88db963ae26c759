"""Finds TensorFlow's random ops whose state no checkpoint can hold. It imports no TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tfmpload.adapters.keras import internals

# A generator in a variable could be saved, but `map` has drawn from it ahead of the steps.
_STEPS_OF_A_GENERATOR = ("AssignVariableOp", "RngReadAndSkip")


def is_random_op(kind: str, settings: Iterable[str]) -> bool:
    """These keep their state in the kernel. cuDNN's take seeds even if they draw nothing."""
    return "seed2" in settings and not kind.startswith("Cudnn")


def notice(in_model: set[str], dataset: Any) -> str | None:
    """`in_model` has the names of the random ops that a step has run."""
    places = [f"the model ({', '.join(sorted(in_model))})"] * bool(in_model)
    if not (places := places + ["the dataset's map"] * _in_maps(dataset)):
        return None
    return (
        f"No checkpoint can hold the state of the random ops in {' and in '.join(places)}, so a "
        "resumed run is right, but its bits differ from an unbroken one's. For the same bits, "
        "draw in load, or in the model with keras.random and a SeedGenerator."
    )


def _in_maps(dataset: Any) -> bool:
    for _, graph in internals.map_functions(dataset):
        definition = graph.as_graph_def()
        inner = [node for function in definition.library.function for node in function.node_def]
        for node in (*definition.node, *inner):
            if is_random_op(node.op, node.attr) or node.op in _STEPS_OF_A_GENERATOR:
                return True
    return False
