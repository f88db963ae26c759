"""The loaders that the fixtures were saved from, and helpers for their statuses."""

import json

import numpy as np

import tfmpload
from tfmpload import (
    Balanced,
    Blocks,
    Buckets,
    Loader,
    Mix,
    Pack,
    Stream,
    Weighted,
)

NAMES = [f"data/{kind}/{number}.jpg" for kind in ("cat", "dog") for number in range(5)]


def inline(source=range(10), load=None, **options):
    defaults = {"batch_size": 3, "shuffle": True, "seed": 0, "num_workers": 0}
    return Loader(source, load, **{**defaults, **options})


def through_json(loader, **options):
    return json.loads(json.dumps(loader.get_status(**options)))


def after(loader, batches):
    for _ in range(batches):
        loader.get_batch()
    return through_json(loader)


def items(batches):
    return [item for batch in batches for item in batch.tolist()]


LENGTH = 60
SAMPLERS = {
    "balanced": Balanced([i % 7 % 3 for i in range(LENGTH)]),
    "weighted": Weighted([i % 4 / 3 for i in range(LENGTH)], num_samples=70),
    "buckets": Buckets([i * i % 31 for i in range(LENGTH)]),
    "blocks": Blocks([10, 0, 25, 5, 1, 19], window=2),
}


def read(part):
    name, count = part
    return range(1000 * name, 1000 * name + count)


def first(loader, count):
    return [loader.get_batch() for _ in range(count)]


def filtered(part):
    return (item for item in read(part) if np.random.rand() < 0.8)


def tokens(item):
    return np.full(item * 7 % 23, item) + (tfmpload.rng().random() < 0.5)


def fixture_loader():
    stream = Stream(list(enumerate([30, 0, 45, 9], 1)), filtered, interleave=2, window=8)
    pack = Pack(23, split=False)
    mix = Mix([stream, range(11)], [0.7, 0.3])
    return Loader(mix, tokens, collate=pack, batch_size=2, shuffle=True, seed=5, num_workers=0)
