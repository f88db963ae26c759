"""Variables for tfmpload's own bookkeeping, which are no part of a model."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf


def host_variables(dtype: tf.DType, *values: float) -> list[tf.Variable]:
    """Plain variables on the CPU, even inside a distribution strategy's scope."""

    def make(value: float) -> tf.Variable:
        with tf.device("CPU:0"):
            return tf.Variable(value, dtype=dtype, trainable=False)

    with ThreadPoolExecutor(1) as thread:  # A scope reaches no other thread.
        return list(thread.map(make, values))
