"""Code that asks the system for a seed while a sample is loaded gets one from that sample.

That is `np.random.default_rng()`, `random.Random()`, `random.seed()` and TensorFlow's random ops.
Outside a sample, and for the standard library, which names temporary files so, they work as ever.
"""

from __future__ import annotations

import hashlib
import itertools
import random
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy.random.bit_generator

from tfmpload.samples.draws import Sample, current_sample, is_worker, python_generator
from tfmpload.script import files
from tfmpload.system import effects

_TF_SEEDS = "tensorflow.python.framework.random_seed"
_TF_CONTEXT = "tensorflow.python.eager.context"
_MOST_KERNELS = 1024
_PLACE_DEPTH = 8

_used_seeds: set[tuple[int, int]] = set()  # TensorFlow has cached a kernel for each.


def take_over() -> bool:
    """Wraps the seed sources of the imported libraries. Returns whether TensorFlow is one.

    In the trainer, that lasts only while the user's loading code runs.
    """
    wrap = effects.wrap if is_worker() else effects.wrap_for_now
    wrap(numpy.random.bit_generator, "randbits", _numpy_bits)
    # Numba knows `random.seed` by its identity, so what is wrapped is the method that this calls.
    wrap(random.Random.__base__, "seed", _python_seed)
    seeds, context = sys.modules.get(_TF_SEEDS), sys.modules.get(_TF_CONTEXT)
    if has_tensorflow := hasattr(seeds, "get_seed"):
        wrap(context, "set_global_seed", _tensorflow_set_seed)
        wrap(seeds, "get_seed", _tensorflow_seeds)
    return has_tensorflow


def _bits(sample: Sample, count: int, maker: FrameType | None = None) -> int:
    """Random bits that depend on the sample, and on how many requests it has made."""
    draws, number, _, _, owner, requests = sample
    requests.append(None)
    if maker is not None:
        owner.note_unseeded(_place(maker))
    digest = hashlib.shake_128(f"{draws.key} {number} {len(requests)}".encode())
    return int.from_bytes(digest.digest(-(-count // 8)), "little") >> -count % 8


def _place(frame: FrameType | None) -> object:
    """A line of the user's code, with the lines of it that have led there."""
    lines = itertools.islice(traceback.walk_stack(frame), _PLACE_DEPTH)
    own = itertools.takewhile(lambda pair: _module(pair[0])[0] != "tfmpload", lines)
    return tuple([(each.f_code, line) for each, line in own])


def _module(frame: FrameType) -> list[str]:
    return str(frame.f_globals.get("__name__")).split(".")


def _numpy_bits(original: Callable[[int], int], count: int) -> int:
    if (sample := current_sample()) is None:
        return original(count)
    maker = sys._getframe(2)
    # A generator is also made without a seed to be given a state next, as when it is copied.
    if _module(maker)[:2] in (["numpy", "random"], ["tfmpload", "samples"]):
        return original(count)
    return _bits(sample, count, maker)


def _python_seed(original: Callable[..., None], generator: Any, a: Any = None) -> None:
    if a is None and (sample := current_sample()) is not None:
        maker = sys._getframe(2)
        while _module(maker) == ["random"] and maker.f_back:
            maker = maker.f_back
        if not files.is_standard(_module(maker)[0]):
            a = _bits(sample, 128, None if generator is python_generator() else maker)
    original(generator, a)


def _tensorflow_set_seed(original: Callable[[Any], None], seed: Any) -> None:
    if (sample := current_sample()) is not None:
        *_, requests = sample
        requests.append(_TF_SEEDS)  # The code has seeded TensorFlow for this sample itself.
    original(seed)


def _tensorflow_seeds(original: Callable[[Any], Any], op_seed: Any) -> Any:
    """`tf.random.set_seed` for each sample would have TensorFlow build all its kernels anew."""
    if (sample := current_sample()) is None:
        return original(op_seed)
    *_, owner, requests = sample
    if _TF_SEEDS in requests:
        return original(op_seed)
    context = sys.modules[_TF_CONTEXT]
    if not context.executing_eagerly():
        owner.say(
            "The loading code has a random op inside a tf.function, whose draws can't belong to "
            "the sample. So the batches depend on the workers, and a resume is not exact. Remove "
            "tf.function, or use tf.random.stateless_* with a seed from tfmpload.rng()."
        )
        return original(op_seed)
    first, second = divmod(_bits(sample, 62), 1 << 31)
    seeds = first, second | 1
    # A cached kernel would go on from its last draw. The caller's cache also holds the model's.
    if seeds in _used_seeds or (len(_used_seeds) > _MOST_KERNELS and is_worker()):
        _used_seeds.clear()
        context.context().clear_kernel_cache()
    _used_seeds.add(seeds)
    return seeds
