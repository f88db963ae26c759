"""A loader's status as something that `tf.train.Checkpoint` can save."""

from __future__ import annotations

import json

import tensorflow as tf

from tfmpload.loader import Loader


class LoaderState(tf.train.experimental.PythonState):  # type: ignore[misc]
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def serialize(self) -> str:
        return json.dumps(self._loader.get_status())

    def deserialize(self, string_value: str | bytes) -> None:
        self._loader.set_status(json.loads(string_value))
