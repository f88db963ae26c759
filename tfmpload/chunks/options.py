"""The arguments that say how items become batches."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tfmpload.executor.functions import Function
from tfmpload.snapshot.importing import InFile
from tfmpload.sources.gather import Gatherer
from tfmpload.sources.tables import as_samples


@dataclass(frozen=True)
class LoadOptions:
    source: Any
    load: Function | InFile | None = None
    collate: Function | InFile | None = None
    setup: Function | InFile | None = None
    load_batches: bool = False
    items_are_batches: bool = False
    collate_is_users: bool = False  # And not `Pad` or `Ragged`.
    reads: Mapping[str, Function | InFile] = field(default_factory=dict)  # Those of streams.

    @functools.cached_property
    def is_rowwise(self) -> bool:
        """Whether each sample goes straight into its row, so that workers can share a batch."""
        return self.collate is None and not self.load_batches and not self.items_are_batches

    @property
    def parts(self) -> dict[str, Any]:
        """The user's code and data, by the names of their arguments."""
        parts = {name: getattr(self, name) for name in ("source", "load", "collate", "setup")}
        return {name: part for name, part in parts.items() if part is not None} | {**self.reads}

    @property
    def takes_items_as_samples(self) -> bool:
        """Whether no code of the user's sees an item."""
        return self.load is None and not self.collate_is_users

    @property
    def makes_own_batches(self) -> bool:
        """Whether the user's code decides a batch's shapes, as it does if it pads."""
        return self.collate_is_users or self.load_batches or self.items_are_batches

    def to_read(self, source: Any) -> Any:
        """A sized source as the workers are to have it. The user's code gets items as they are."""
        return as_samples(source) if self.takes_items_as_samples else source

    def gatherer(self) -> Gatherer | None:
        return Gatherer.of(self.source) if self.is_rowwise and self.load is None else None
