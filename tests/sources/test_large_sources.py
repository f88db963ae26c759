"""A large source is held once, and `load` can change no source."""

import collections
import copy
import dataclasses
import gc
import json
import os
import random
import tracemalloc
import types

import numpy as np
import pandas as pd
import pytest
from PIL import Image

MILLION = 10**6


def holder_of(**attributes):
    class Holder:
        def __len__(self):
            return len(self.records)

        def __getitem__(self, index):
            return self.records[index]

    vars(holder := Holder()).update(attributes)
    return holder


def nested(n):
    return {"file": f"{n:09}.jpg", "label": np.int64(n % 10), "box": [n, n, np.float32(0.1)]}


def in_an_object():
    records = [(f"{n:09}.jpg", n % 10) for n in range(MILLION)]
    return holder_of(records=records, labels=list(range(MILLION))), repr


def nested_records():
    return [nested(n) for n in range(MILLION // 2)], repr


def in_a_closure_by_key():
    notes = collections.defaultdict(list, {n: [{"area": n / 2}] for n in range(MILLION // 4)})
    names = {f"{n}.jpg": n for n in range(MILLION // 4)}
    return range(MILLION // 4), lambda n: repr((notes[np.int64(n)], names[f"{n}.jpg"], notes[-1]))


def dataclasses_that_share_a_part():
    record = dataclasses.make_dataclass("Record", ["path", "meta"])
    meta = {"classes": [f"class {n}" for n in range(1000)]}
    records = [record(f"{n}.jpg", meta) for n in range(MILLION // 2)]
    return holder_of(records=records), lambda item: f"{item.path} {len(item.meta['classes'])}"


def many_short_lists():
    parts = [holder_of(records=[(f"{n}/{m}.jpg", m) for m in range(5000)]) for n in range(150)]
    return range(150 * 5000), lambda n: repr(parts[n // 5000][n % 5000])


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        in_an_object,
        nested_records,
        in_a_closure_by_key,
        dataclasses_that_share_a_part,
        many_short_lists,
    ],
)
def test_a_worker_holds_little_of_a_large_source(make_loader, make):
    source, load = make()
    options = {"batch_size": 1000, "shuffle": True, "seed": 0}
    loader, alone = (make_loader(source, load, num_workers=n, **options) for n in (1, 0))
    for _ in range(20):
        assert loader.get_batch().tolist() == alone.get_batch().tolist()
    assert loader.stats()["workers"][0]["memory"] < 60 << 20


@pytest.mark.slow
def test_the_trainer_keeps_no_copy_of_a_long_list(make_loader):
    paths = [f"{'folder/' * 40}{number}.jpg" for number in range(50_000)]
    make_loader(paths[:8], len, batch_size=8, num_workers=1).get_batch()  # For the imports.
    tracemalloc.start()
    try:
        loader = make_loader(paths, len, batch_size=8, num_workers=1)
        assert loader.get_batch()[0] == len(paths[0])
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < sum(map(len, paths)) / 4
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_shared_lists_and_dicts_act_as_the_real_ones(make_loader):
    rows = [{"n": n, "box": [n]} for n in range(80_000)]
    by_name = {f"{n}.jpg": [n] for n in range(120_000)}
    source = holder_of(records=[0], rows=rows, by_name=by_name)
    script = os.getpid()

    def load(item):
        rows, by_name = source.rows, source.by_name
        assert (type(rows) is list) == (type(by_name) is dict) == (os.getpid() == script)
        seen = [isinstance(rows, list), isinstance(by_name, dict), rows[-1], rows[2:9:3], len(rows)]
        seen += [random.Random(0).choice(rows), next(reversed(rows)), rows[3] is rows[3]]
        seen += [by_name.get("no"), "7.jpg" in by_name, 7 in by_name, next(iter(by_name.items()))]
        held, rows[1] = rows[0], "replaced"
        rows[5]["box"].append(1)
        by_name["new"], by_name["3.jpg"][0] = 1, "changed"
        seen.append(sum(row["n"] for row in rows[10:5000]) + len(list(by_name.values())))
        held["late"] = True
        seen += [rows[:6], by_name["3.jpg"], by_name["new"], len(by_name)]
        rows.append("last")
        del by_name["0.jpg"]
        seen += [rows[-1], rows[5], len([0] + rows), rows == copy.copy(rows), by_name.pop("3.jpg")]  # noqa: RUF005
        return json.dumps(seen)

    assert make_loader(source, load, batch_size=1, num_workers=1).get_batch()[0] == load(0)


@pytest.mark.slow
def test_records_that_cant_be_packed_one_by_one_travel_whole(make_loader):
    class Node:
        def __init__(self, number, nodes):
            self.number, self.all = number, nodes

    nodes = []
    nodes += [Node(number, nodes) for number in range(20_000)]
    loader = make_loader(nodes, lambda node: node.all[node.number - 1].number, batch_size=3)
    assert loader.get_batch().tolist() == [19_999, 0, 1]


def mutable_items():
    class Plain:
        def __init__(self):
            self.box, self.itself = [1.0], self

    class Slotted:
        __slots__ = ("box",)

    frozen = dataclasses.make_dataclass("Frozen", ["box"], frozen=True)
    slotted, by_key, by_name = Slotted(), lambda item: item["box"], lambda item: item.box
    slotted.box = [1.0]
    return {
        "OrderedDict": (collections.OrderedDict(box=[1.0]), by_key),
        "defaultdict": (collections.defaultdict(list, box=np.ones(1)), by_key),
        "UserDict": (collections.UserDict(box=[1.0]), by_key),
        "deque": (collections.deque([[1.0]]), lambda item: item[0]),
        "bytearray": (bytearray([1]), lambda item: item),
        "namespace": (types.SimpleNamespace(box=[1.0]), by_name),
        "object": (Plain(), lambda item: item.itself.box),
        "slots": (slotted, by_name),
        "dataclass": (frozen([1.0]), by_name),
        "Series": (pd.Series([1.0]), lambda item: item),
    }


@pytest.mark.parametrize("place", ["list", "object"])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_load_gets_a_copy_of_any_mutable_item(make_loader, place, num_workers):
    kinds = mutable_items()
    items = [None, *[(name, item) for name, (item, _) in kinds.items()]]
    parts = {name: part for name, (_, part) in kinds.items()}

    def load(pair):
        if pair is None:
            return 2.0
        box = parts[pair[0]](pair[1])
        box[0] *= 2
        return float(box[0])

    source = items if place == "list" else holder_of(records=items)
    loader = make_loader(source, load, batch_size=len(items), num_workers=num_workers)
    for _ in range(3):
        assert dict(zip(kinds, loader.get_batch()[1:], strict=True)) == dict.fromkeys(kinds, 2)


def test_images_and_the_rows_of_a_structured_array_are_copied_too(make_loader):
    def load(item):
        image, row = item
        image.thumbnail((image.width // 2, 8))
        row["count"] += 1
        return image.width, row["count"]

    source = [Image.new("L", (8, 8))], np.zeros(1, [("count", "i8")])
    loader = make_loader(source, load, batch_size=1, num_workers=0)
    assert [np.ravel(loader.get_batch()).tolist() for _ in range(2)] == [[4, 1]] * 2


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_item_that_is_looked_up_stays_itself(make_loader, num_workers):
    class Clip:
        pass

    labels = {Clip(): number for number in range(3)}
    loader = make_loader(
        list(labels), lambda clip: labels[clip], batch_size=3, num_workers=num_workers
    )
    assert loader.get_batch().tolist() == [0, 1, 2]
