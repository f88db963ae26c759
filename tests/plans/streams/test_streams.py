"""A stream gives each item once, in an order and with draws that no worker has a say in."""

import base64
import dataclasses
import itertools
import json
import os
import random
import threading
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stored import filtered, first, fixture_loader, read, tokens
from support import as_bytes, saved

import tfmpload
from tfmpload import Loader, Mix, Pack, Stream

UNEVEN = list(enumerate([0, 3, 700, 0, 1, 41, 0]))
EVERY_ITEM = [1000 * name + number for name, count in UNEVEN for number in range(count)]


def read_noisily(part):
    own, unseeded = tfmpload.rng(), np.random.default_rng()
    for item in read(part):
        yield item, np.random.randn() + random.random() + own.random() + unseeded.random()


def load_noisily(item):
    return item, np.random.rand(2), tfmpload.rng().random()


def items_of(batches):
    return [item for batch in batches for item in batch.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_bytes_are_the_same_for_any_number_of_workers(make_loader, shuffle):
    def two_epochs(num_workers):
        stream = Stream(UNEVEN, read_noisily, interleave=2, window=64)
        loader = make_loader(
            stream, load_noisily, batch_size=16, shuffle=shuffle, seed=3, num_workers=num_workers
        )
        return list(loader), list(loader)

    one, two = two_epochs(0)
    for epoch in (one, two):
        items = items_of(batch[0][0] for batch in epoch)
        assert sorted(items) == EVERY_ITEM and (items == EVERY_ITEM) != shuffle
    for draws in (lambda batch: batch[0][1], lambda batch: batch[1][:, 0]):
        assert len(set(items_of(map(draws, one + two)))) > 2 * len(EVERY_ITEM) - 3
    for num_workers in (1, 2, 3):
        assert list(map(as_bytes, two_epochs(num_workers))) == [as_bytes(one), as_bytes(two)]


def test_read_draws_as_it_would_in_the_script(make_loader):
    def generate():
        np.random.seed(0)
        random.seed(1)
        for _ in range(5000):
            yield np.float64(np.random.randn() + random.random())

    loader = make_loader(generate, lambda x: x + 0 * np.random.rand(), batch_size=100)
    assert items_of(loader) == list(generate())


def test_a_window_is_permuted_and_drains_before_the_next():
    loader = Loader(Stream([(0, 200)], read, window=50), batch_size=50, shuffle=True, num_workers=0)
    for start, batch in zip(range(0, 200, 50), loader, strict=True):
        assert sorted(batch) == list(range(start, start + 50)) != batch.tolist()


def test_interleave_is_the_number_of_parts_in_a_window():
    stream = Stream([(name, 100) for name in range(9)], read, interleave=3, window=60)
    loader = Loader(stream, batch_size=60, shuffle=True, seed=0, num_workers=0)
    epochs = [[set(batch // 1000) for batch in loader] for _ in range(2)]
    assert all(len(parts) == 3 for parts in epochs[0]) and epochs[0] != epochs[1]


def test_one_part_keeps_all_workers_busy(make_loader):
    def load(item):
        time.sleep(0.003)
        return os.getpid()

    loader = make_loader(lambda: range(900), load, batch_size=10, num_workers=3)
    assert len(set(items_of(loader))) == 3


def test_parts_are_read_by_all_workers(make_loader):
    stream = Stream(range(4), lambda part: [os.getpid()])
    assert len(set(items_of(make_loader(stream, batch_size=4, shuffle=True)))) == 2


def test_an_endless_stream_is_its_epochs_one_after_the_other():
    options = {"batch_size": 8, "shuffle": True, "seed": 1, "num_workers": 0}
    finite = Loader(Stream(UNEVEN, read), **options)
    expected = items_of(finite) + items_of(finite) + items_of(finite)
    endless = Loader(Stream(UNEVEN, read, endless=True), **options)
    assert items_of(itertools.islice(endless, 200)) == expected[:1600]
    assert (endless.epoch, endless.global_step) == (2, 200)


def test_sample_info_gives_the_part_the_number_and_the_epoch():
    def load(item):
        (part, number), epoch = tfmpload.sample_info()
        return [item, 1000 * part + number, epoch]

    stream = Stream([(0, 2), (1, 1)], read, endless=True)
    assert Loader(stream, load, batch_size=4, num_workers=0).get_batch().tolist() == [
        [0, 0, 0],
        [1, 1, 0],
        [1000, 1000, 0],
        [0, 0, 1],
    ]


@pytest.mark.slow
def test_the_other_arguments_do_what_they_do_for_a_sized_source(make_loader):
    def batches(load=None, **options):
        loader = make_loader(lambda: range(10), load, **{"batch_size": 4, **options})
        return [batch.tolist() for batch in loader]

    assert batches(drop_remainder=True, num_workers=0) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert batches(np.flip, load_batches=True)[2] == [9, 8]
    assert batches(lambda n: [1] * (n % 3), collate=tfmpload.Pad())[2] == [[1, 1], [0, 0]]
    assert batches(np.arange, batch_size=None, num_workers=0)[3] == [0, 1, 2]
    repeating = make_loader(
        Stream(UNEVEN, read_noisily),
        load_noisily,
        batch_size=99,
        shuffle=True,
        same_each_epoch=True,
    )
    assert as_bytes(repeating) == as_bytes(repeating)


def test_an_item_that_read_goes_on_to_change_is_kept_as_it_was():
    def generate():
        buffer = np.zeros(1)
        for number in range(5):
            buffer[0] = number
            yield buffer

    assert Loader(generate, batch_size=5, num_workers=0).get_batch().ravel().tolist() == [*range(5)]


def test_leaving_a_pass_and_skip_epoch_both_move_on(make_loader):
    loader = make_loader(Stream(UNEVEN, read), batch_size=2, shuffle=True, seed=0)
    begun = items_of(itertools.islice(loader, 300))
    two = items_of(loader)
    other = make_loader(Stream(UNEVEN, read), batch_size=2, shuffle=True, seed=0, num_workers=0)
    assert other.get_batch().tolist() == begun[:2]
    other.skip_epoch()
    assert items_of(other) == two and sorted(two) == EVERY_ITEM and two[:600] != begun


SIZES = st.lists(st.integers(0, 25), min_size=1, max_size=6).map(lambda s: [*s, 12])


@st.composite
def loaders(draw):
    def stream(**options):
        parts = list(enumerate(draw(SIZES), 1))
        shape = {"interleave": draw(st.integers(1, 4)), "window": draw(st.integers(1, 30))}
        return Stream(parts, filtered, **shape, **options)

    kind = draw(st.sampled_from(["stream", "endless", "mix", "mix with length", "sized"]))
    if kind.startswith("mix"):
        length = draw(st.integers(8, 60)) if kind != "mix" else None
        weights = draw(st.lists(st.integers(1, 9), min_size=3, max_size=3))
        source = Mix([stream(), range(7), stream()], weights, length=length)
    else:
        source = range(1, 150) if kind == "sized" else stream(endless=kind == "endless")
    options = {"batch_size": draw(st.integers(1, 4)), "seed": draw(st.integers(0, 99))}
    options |= {"shuffle": draw(st.booleans()), "drop_remainder": draw(st.booleans())}
    if kind == "sized" or draw(st.booleans()):
        options |= {"load": tokens, "collate": Pack(23, split=draw(st.booleans()))}
        options["drop_remainder"] &= kind == "sized"
    else:
        options["load"] = load_noisily
    return lambda num_workers: Loader(source, num_workers=num_workers, **options)


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(loaders())
def test_a_status_after_any_batch_gives_exactly_the_rest(make):
    loader, other, statuses, batches = make(0), make(0), [], []
    for _ in range(24):
        statuses.append(saved(loader))
        batches.append(loader.get_batch())
    for step, status in enumerate(statuses[:-3]):
        other.set_status(status)
        assert saved(other) == status
        assert as_bytes(first(other, 3)) == as_bytes(batches[step : step + 3])
        assert saved(other) == statuses[step + 3]


@pytest.mark.slow
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(loaders())
def test_a_status_gives_the_rest_with_other_workers(make):
    loader = make(0)
    with make(2) as other:
        for _ in range(4):
            other.set_status(saved(loader))
            assert as_bytes(first(other, 9)) == as_bytes(first(loader, 9))
            assert saved(other) == saved(loader)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_resume_opens_no_finished_part_and_loads_no_skipped_item(make_loader, log, shuffle):
    def logged(part):
        log.add(f"open {part[0]}")
        return read(part)

    def load(item):
        log.add(f"load {item}")
        return item

    stream = Stream([(name, 40) for name in range(12)], logged, interleave=2, window=16)
    options = {"batch_size": 8, "shuffle": shuffle, "seed": 0}
    loader = make_loader(stream, load, num_workers=0, **options)
    done = items_of(first(loader, 30))
    status = saved(loader)
    log.path.write_text("")
    other = make_loader(stream, load, num_workers=1, **options)
    other.set_status(status)
    rest = items_of(other)
    assert len({*done, *rest}) == len(done + rest) == 480
    expected = [f"load {item}" for item in rest] + [f"open {n}" for n in {i // 1000 for i in rest}]
    assert sorted(log.lines()) == sorted(expected)


class Counting:
    def __init__(self, log, lag=0):
        self.log, self.lag, self.next = log, lag, 0

    def __iter__(self):
        while self.next < 5000:
            self.log.append(self.next)
            self.next += 1
            yield self.next - 1

    def state_dict(self):
        return {"next": self.next - self.lag}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize("lag", [0, 1])
def test_a_part_seeks_with_its_state_dict_if_that_is_right(lag, caplog):
    log = []
    stream = Stream([0], lambda _: Counting(log, lag), window=100)
    loader, other = (Loader(stream, batch_size=50, shuffle=True, num_workers=0) for _ in range(2))
    first(loader, 81)
    other.set_status(saved(loader))
    expected = items_of(first(loader, 19))
    log.clear()
    assert items_of(other) == expected
    assert (min(log) > 3800) != lag
    assert ("Check load_state_dict()" in caplog.text) == lag


@pytest.mark.slow
def test_an_object_with_state_begins_each_pass_afresh(make_loader):
    loader = make_loader(Counting([]), batch_size=1000, num_workers=1)
    assert items_of(loader) == items_of(loader) == list(range(5000))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("left", [0, 35, 45])
def test_a_part_that_has_shrunk_is_a_status_error(shuffle, left):
    sizes = [100]
    stream = Stream(["a.jsonl"], lambda _: range(sizes[0]), window=20)
    loader = Loader(stream, batch_size=10, shuffle=shuffle, on_error="drop", num_workers=0)
    first(loader, 5)
    status, sizes[0] = saved(loader), left
    loader.set_status(status)
    with pytest.raises(tfmpload.StatusError, match=r"a\.jsonl.* has changed"):
        loader.get_batch()


def test_a_part_that_has_other_items_at_the_resume_is_a_status_error(tmp_path):
    (path := tmp_path / "first").write_text("0")
    stream = Stream([path], lambda path: range(int(path.read_text()), 2000))
    loader = Loader(stream, batch_size=9, num_workers=0)
    loader.get_batch()
    status = saved(loader)
    path.write_text("1000")
    loader.set_status(status)
    with pytest.raises(tfmpload.StatusError, match="now gives other items than before"):
        loader.get_batch()


def test_the_status_is_small_however_many_parts_there_are():
    stream = Stream(range(100_000), lambda part: range(part, part + 600))
    pack = Pack(23, split=False)
    loader = Loader(stream, tokens, collate=pack, batch_size=16, shuffle=True, num_workers=0)
    for _ in range(100):
        loader.get_batch()
        assert len(json.dumps(loader.get_status())) < 4096


def variants(value):
    """The value with one of its parts missing or of another kind."""
    yield from (None, "x", -1, [[]], 1.5)
    keys = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    for key in keys:
        shorter = value.copy()
        del shorter[key]
        yield shorter
        for part in variants(value[key]):
            changed = value.copy()
            changed[key] = part
            yield changed


def test_a_damaged_status_is_refused_or_works():
    loader, refused = fixture_loader(), 0
    first(loader, 7)
    for status in variants(good := saved(loader)):
        loader.set_status(good)
        try:
            loader.set_status(status)
        except tfmpload.StatusError:
            refused += 1
            assert saved(loader) == good
        else:
            assert loader.get_batch()["tokens"].shape == (2, 23)
    assert refused > 250


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Stream(["b", "a"], read), {}, "other file names"),
        (Stream(["a"], read), {}, "another number of parts"),
        (Stream(["a", "b"], read, interleave=1), {}, "another interleave"),
        (Stream(["a", "b"], read, window=9), {}, "another window"),
        (Stream(["a", "b"], read, endless=True), {}, "endless"),
        (Stream(["a", "b"], read), {"seed": 1}, "another seed"),
        (Stream(["a", "b"], read), {"collate": Pack(8)}, "Pack"),
        (["a", "b"], {}, "with a stream"),
    ],
)
def test_a_status_of_another_loader_is_refused(source, options, message):
    usual = {"batch_size": 1, "shuffle": True, "seed": 0}
    status = Loader(Stream(["a", "b"], read), **usual).get_status()
    with pytest.raises(tfmpload.StatusError, match=message):
        Loader(source, **{**usual, **options}).set_status(status)


def sharded(source, count, batch_size, **options):
    options |= {"batch_size": batch_size, "shuffle": True, "seed": 0, "num_workers": 0}
    return [Loader(source, shard=(index, count), **options) for index in range(count)]


def test_the_shards_of_a_finite_stream_take_equal_steps_and_resume_as_more():
    stream = Stream(UNEVEN, read, window=64)
    two, four = sharded(stream, 2, 4), sharded(stream, 4, 2)
    begun = [item for host in two for item in items_of(first(host, 20))]
    for host in four:
        host.set_status(saved(two[0]))
    rests = [list(host) for host in four]
    assert [len(rest) for rest in rests] == [74] * 4
    assert [len(rest[-1]) for rest in rests] == [1, 0, 0, 0]
    assert sorted(begun + items_of(itertools.chain(*rests))) == EVERY_ITEM


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(2, 4, 4, 1, 2), (2, 3, 8, 5, 2), (1, 9, 3, 7, 1)], ids=str)
@pytest.mark.parametrize("collate", [None, Pack(9), Pack(9, split=False)])
def test_the_hosts_of_an_endless_mix_lose_and_repeat_nothing_when_their_number_changes(
    collate, counts
):
    def load(item):
        info = tfmpload.sample_info()
        name = (info.epoch * 2 + info.source) * 100_000 + item + 1
        return name if collate is None else 10 * name + np.arange(item % 7 + 1)

    parts = [(name, 5 + 7 * name) for name in range(9)]
    mix = Mix([Stream(parts, read, interleave=4, window=24), range(50)], [3, 1])
    seen, statuses = [], None
    for count, steps in zip(counts, [7, 5, 3, 9, 400], strict=True):
        hosts = sharded(mix, count, 3, load=load, collate=collate)
        for host in hosts:
            if statuses:
                host.set_status(statuses)
            for batch in first(host, steps):
                seen += (batch["tokens"][batch["segment_ids"] > 0] if collate else batch).tolist()
        statuses = [saved(host) for host in hosts]
    wanted = [(item, item + 1) for part in parts for item in read(part)]
    wanted += [(item, 100_001 + item) for item in range(50)]
    tokens = [10 * name + n for item, name in wanted for n in range(item % 7 + 1)]
    assert len(set(seen)) == len(seen)
    assert set(tokens if collate else [name for _, name in wanted]) <= set(seen)
    one, other = sharded(mix, 2, 3, load=load, collate=collate)
    with pytest.raises(tfmpload.StatusError, match="pass their list"):
        other.set_status(saved(one))


def test_a_host_of_an_endless_stream_reads_only_its_own_parts():
    opened = []

    def noted(part):
        opened.append(part[0])
        return read(part)

    own = []
    for host in sharded(Stream([(n, 50) for n in range(8)], noted, endless=True), 2, 10):
        opened.clear()
        own.append({item // 1000 for item in items_of(first(host, 15))})
        assert set(opened) == own[-1]
    assert sorted([*own[0], *own[1]]) == list(range(8))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Loader((n for n in [1]), batch_size=1), TypeError, "Pass its function"),
        (lambda: Loader(read, batch_size=1), TypeError, "takes no arguments"),
        (lambda: Stream("a.gz", read), TypeError, r"Pass \[path\]"),
        (lambda: Stream(Path().glob("*"), read), TypeError, "sorted"),
        (lambda: Stream([], read), ValueError, "parts is empty"),
        (lambda: Stream([1], None), TypeError, "read must be a function"),
        (lambda: Stream([1], read, window=0), ValueError, "window must be at least 1"),
        (lambda: Stream([1], read, interleave=10**6), ValueError, "interleave must be at most"),
        (lambda: len(Loader(list, batch_size=1)), TypeError, "has no len"),
        (lambda: Loader(list, batch_size=1).data_ids, TypeError, "data_ids needs a sized"),
        (lambda: Loader(list, batch_size=1, sampler=tfmpload.Blocks([2])), TypeError, "A sampler"),
        (lambda: sharded(Stream([1], read, endless=True), 2, 1), ValueError, "more parts"),
        (lambda: sharded(range(9), 2, 1, collate=Pack(4)), ValueError, "needs an endless source"),
    ],
)
def test_what_makes_no_stream_is_refused_with_the_way_out(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Stream([1, 2], lambda _: []), {}, "The stream is empty"),
        (Stream([1, 2], lambda _: [], endless=True), {"shuffle": True}, "The stream is empty"),
        (Mix([range(3), list]), {}, "Source 1 of the Mix is empty"),
        (lambda: [1], {"drop_remainder": True}, "leaves no batch"),
        (lambda: "text", {}, "must yield items"),
        (lambda: [(n for n in [1])], {}, "can't be pickled"),
    ],
)
def test_a_stream_without_a_batch_is_an_error(source, options, message):
    with pytest.raises(tfmpload.Error, match=message):
        Loader(source, batch_size=2, num_workers=0, **options).get_batch()


@pytest.mark.slow
def test_get_batch_keeps_its_place_across_a_long_pass():
    loader = Loader(lambda: iter(range(5000)), batch_size=1, num_workers=0)
    assert (loader.get_batch().item(), len(list(loader)), loader.get_batch().item()) == (0, 5000, 1)


def test_an_item_does_not_take_its_class_along(make_loader):
    def set_up():
        Document.lock = threading.Lock()

    @dataclasses.dataclass
    class Document:
        number: int

        def value(self):
            with self.lock:
                return self.number

    loader = make_loader(
        lambda: map(Document, range(4)), Document.value, setup=set_up, batch_size=4
    )
    assert items_of(loader) == [0, 1, 2, 3]


def test_a_thousand_parts_may_be_open(make_loader):
    stream = Stream(range(1000), lambda part: [2 * part, 2 * part + 1], interleave=1000)
    assert sorted(items_of(make_loader(stream, batch_size=64, shuffle=True))) == list(range(2000))


@pytest.mark.parametrize("damage", ["earlier epoch", "later epoch", "nested states"])
def test_a_status_that_no_run_can_have_is_refused(damage):
    loader = Loader(Stream(range(4), lambda _: range(25)), batch_size=4, num_workers=0)
    list(loader), loader.get_batch()
    status = saved(loader)
    if damage == "nested states":
        status["states"] = base64.b64encode(zlib.compress(b"[" * 8000)).decode()
    else:
        status["sources"][0]["lanes"]["2"][0] = 0 if damage == "earlier epoch" else 7
    with pytest.raises(tfmpload.StatusError, match="damaged"):
        loader.set_status(status)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_change_after_a_look_reaches_the_pass(make_loader, num_workers):
    class Numbers:
        first = 0

        def __iter__(self):
            return iter(range(self.first, self.first + 20))

    loader = make_loader(source := Numbers(), batch_size=4, num_workers=num_workers)
    assert next(iter(loader)).tolist() == [0, 1, 2, 3]
    source.first = 100
    assert items_of(loader) == list(range(100, 120))
