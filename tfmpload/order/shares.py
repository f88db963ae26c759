"""Whose turn it is in a `Mix`. Saved statuses depend on it, so it may never change."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any


class Shares:
    """Deals turns down a binary tree, in which each fork is within half a turn of its share.

    It is a Huffman tree, in which those halves add up to less than 1.7 turns for any source.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        heap: list[Any] = [(weight, n, n) for n, weight in enumerate(weights) if weight]
        heapq.heapify(heap)
        while len(heap) > 1:
            (light, first, left), (heavy, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, first, (light, light + heavy, left, right)))
        self._root = heap[0][2]

    def source_at(self, turn: int) -> int:
        node = self._root
        while type(node) is tuple:
            share, whole, left, right = node
            went_left, rest = divmod(turn * share + whole // 2, whole)
            node, turn = (left, went_left) if rest + share >= whole else (right, turn - went_left)
        return node  # type: ignore[no-any-return]


def rows_of_shard(rows: int, index: int, count: int) -> tuple[int, int]:
    """Where a shard's part of a global batch starts, and its size."""
    share, extra = divmod(rows, count)
    return index * share + min(index, extra), share + (index < extra)
