"""Whose turn it is in a `Mix`. Saved statuses depend on it, so it may never change."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfmpload.samples.hashing import Indices

MOST_TURNS = 2048  # At once. Times half the weights' sum of 2**52, that fits 64 bits.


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

    def turns(self, first: int, count: int) -> dict[int, Indices]:
        """For each source that has any of these turns, their places among them."""
        found, forks = {}, [(self._root, first, np.arange(count))]
        while forks:
            node, turn, places = forks.pop()
            if type(node) is not tuple:
                found[node] = places
                continue
            share, whole, left, right = node
            went_left, rest = divmod(turn * share + whole // 2, whole)
            goes_left = (rest + share * np.arange(len(places))) % whole >= whole - share
            ways = (
                (left, went_left, places[goes_left]),
                (right, turn - went_left, places[~goes_left]),
            )
            forks += [way for way in ways if len(way[2])]
        return found

    def counts(self, turns: int) -> Counter[int]:
        """How many of the first so many turns each source has."""
        found, forks = Counter[int](), [(self._root, turns)]
        while forks:
            node, turn = forks.pop()
            if type(node) is tuple:
                share, whole, left, right = node
                went_left = (turn * share + whole // 2) // whole
                forks += [(left, went_left), (right, turn - went_left)]
            else:
                found[node] = turn
        return found
