"""Batches cross into TensorFlow in groups, and nobody can tell."""

import sys

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from support import as_bytes, in_shared_memory, is_idle, wait_until

import tfmpload

WAYS = {
    "gathered": {"source": (np.arange(603), np.arange(603.0)), "num_workers": None},
    "loaded": {"source": range(603), "load": lambda i: (i, np.random.rand(2))},
    "text": {"source": range(603), "load": lambda i: (i, b"\0" * (i % 3))},
    "collated": {"source": range(603), "collate": lambda s: (np.array(s), np.random.rand())},
    "sharded": {"source": range(1201), "load": lambda i: (i, np.random.rand(2)), "shard": (1, 2)},
    "padded": {"source": range(603), "load": lambda i: ([i] * (i % 9), [b"a"] * (i % 2 + 1))}
    | {"collate": tfmpload.Pad(), "batch_size": 5},
    "ready": {"source": range(151), "load": lambda i: ([i] * (1 + i // 40), i), "batch_size": None},
}


@pytest.fixture(params=WAYS)
def pair(request, make_dataset, make_loader):
    """A dataset whose buffer is full, so that groups form, and a plain loader like it."""
    options = {"batch_size": 4, "shuffle": True, "seed": 0, **WAYS[request.param]}
    dataset = make_dataset(**options)
    if request.param != "gathered":
        wait_until(lambda: is_idle(dataset.loader.start()) and is_idle(dataset.loader.start()))
    return dataset, make_loader(**{**options, "num_workers": 0})


def plain(batch):
    return tuple(np.asarray(t.numpy(), object if t.dtype == tf.string else None) for t in batch)


def test_stream_and_status_are_exact_after_every_batch(pair):
    dataset, twin = pair
    most_ahead = 0
    for step, batch in enumerate(dataset.repeat(2), start=1):
        assert as_bytes([plain(batch)]) == as_bytes([twin.get_batch()])
        assert dataset.loader.get_status() == twin.get_status()
        most_ahead = max(most_ahead, dataset.loader.stats()["batches"] - step)
    assert step == 2 * len(twin)
    assert most_ahead > 0, "No group has formed."


def test_a_seek_ends_a_pass_in_the_middle_of_a_group(pair):
    dataset, twin = pair
    old = iter(dataset)
    for _ in range(3):
        next(old), twin.get_batch()
    dataset.loader.set_status(dataset.loader.get_status())
    new = iter(dataset)
    assert as_bytes([plain(next(new))]) == as_bytes([twin.get_batch()])
    assert list(old) == []
    assert dataset.loader.batch_idx == 4
    assert len(list(new)) == len(twin) - 4


def test_the_status_follows_whichever_reader_handed_over_last(pair):
    dataset, _ = pair
    batches, seen = iter(dataset), []
    for read in (batches.get_next, batches.get_next, dataset.loader.get_batch, batches.get_next):
        read()
        seen.append(dataset.loader.batch_idx)
    assert seen == [1, 2, 1, 3]


def test_a_cache_never_keeps_a_pass_that_failed(make_dataset, tmp_path):
    def load(item):
        return item if item != 9 or (tmp_path / "mended").exists() else 1 / 0

    dataset = make_dataset(range(16), load, batch_size=2, capacity=1)
    cached = dataset.cache()
    batches = iter(cached)
    with pytest.raises(tf.errors.UnknownError, match=tfmpload.SampleError.__name__):
        list(batches)
    with pytest.raises(tf.errors.UnknownError, match="sample 9"):
        next(batches)  # As a prefetch thread would.
    del batches
    (tmp_path / "mended").touch()
    assert np.concatenate(list(cached)).tolist() == list(range(16))


def test_a_look_at_the_last_batch_of_a_restored_epoch_costs_nothing(pair):
    dataset, twin = pair
    status = {"batch_idx": len(twin) - 1, "data_ids": twin.data_ids}
    for data, loader in ((dataset, dataset.loader), (twin, twin)):
        loader.set_status(status)
        next(iter(data))
        assert [len(list(data)), len(list(data))] == [1, len(twin)]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_declared_dtype_holds_for_the_samples_after_one_that_breaks_it(make_loader, num_workers):
    items = [np.int64(i) if i == 5 else i for i in range(12)]
    loader = make_loader(items, batch_size=4, on_error="drop", num_workers=num_workers)
    next(iter(loader))  # It now expects int64.
    dataset = tfmpload.make_dataset(loader, output_signature=tf.TensorSpec([None], tf.int32))
    assert np.concatenate(list(dataset)).tolist() == [i for i in range(12) if i != 5]


def read_slowly(dataset):
    """As a model does that the loader is ahead of. Yields each batch, and how far it has read."""
    stats = dataset.loader.stats
    before = stats()["batches"]
    for step, batch in enumerate(dataset, start=1):
        yield batch, stats()["batches"] - before - step
        if step % 8 == 1:
            wait_until(lambda: is_idle(dataset.loader))


def larger(width, bad=None, **options):
    """Options for batches that are too large to be copied."""

    def load(item):
        assert item != bad
        return np.full(width, item + np.random.rand(), np.float32), item

    usual = {"batch_size": 2, "seed": 0, "on_error": "replace", "capacity": 24}
    return {"source": range(161), "load": load, **usual, **options}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("is_collated", [False, True])
def test_larger_batches_cross_together_without_a_copy_and_can_be_kept(
    make_dataset, make_loader, is_collated
):
    def collate(samples):
        return tuple(map(np.stack, zip(*samples, strict=True)))

    options = larger(100_000, collate=collate if is_collated else None)
    dataset, twin = make_dataset(**options), make_loader(**options)
    kept, expected, grouped = [], [], []
    for batch, ahead in read_slowly(dataset):
        kept.append(batch), expected.append(twin.get_batch())
        assert dataset.loader.get_status() == twin.get_status()
        grouped += [batch] * (ahead > 0)
    assert as_bytes(map(plain, kept)) == as_bytes(expected)
    assert len(kept) == 81
    assert grouped, "No group has formed."
    assert all(in_shared_memory(image) and not in_shared_memory(label) for image, label in grouped)


def test_a_group_of_larger_batches_survives_a_bad_sample_and_a_seek(make_dataset, make_loader):
    options = larger(100_000, bad=131)
    dataset, twin = make_dataset(**options), make_loader(**options)
    expected, seen, sought = list(twin), [], False
    for batch, ahead in read_slowly(dataset):
        seen.append(plain(batch))
        if ahead and not sought:
            sought = True
            dataset.loader.set_status(dataset.loader.get_status())
    assert sought
    assert len(seen) < len(expected)
    seen += [plain(batch) for batch, _ in read_slowly(dataset)]
    assert as_bytes(seen) == as_bytes(expected)
    assert [error.index for error in dataset.loader.errors] == [131]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("width", [1 << 17, (1 << 17) + 1, 5 << 20], ids=["1MB", "odd", "40MB"])
def test_large_batches_are_not_copied_even_beside_a_bad_sample(make_dataset, width):
    def load(item):
        assert item != 53
        return np.full(width, item, np.int32), item

    dataset = make_dataset(range(64), load, batch_size=2, capacity=12, on_error="replace")
    items, most_ahead = [], 0
    for (images, labels), ahead in read_slowly(dataset):
        assert (np.asarray(images) == np.asarray(labels)[:, None]).all()
        assert in_shared_memory(images) or not items  # The first has no slot to go into.
        items += labels.numpy().tolist()
        most_ahead = max(most_ahead, ahead)
    assert [place for place, item in enumerate(items) if item != place] == [53]
    assert (most_ahead + 1) * width * 8 <= 96 << 20  # The manual's bound on what shares memory.
    assert most_ahead > 0 or width % 2, "No group has formed."


@pytest.mark.parametrize("size", [1, 600_000])
def test_every_kind_of_leaf_leaves_a_group_as_it_was_loaded(make_dataset, make_loader, size):
    def load(item):
        kinds = (bool, np.uint8, np.uint64, np.float16, np.complex64)
        parts = {str(np.dtype(kind)): np.full((1, 3), item).astype(kind) for kind in kinds}
        parts["empty"] = np.zeros((0, 2))
        return np.full(size, item, np.uint8), parts

    options = {"source": range(65), "load": load, "batch_size": 1, "capacity": 24}
    batches, ahead = zip(*read_slowly(make_dataset(**options)), strict=True)
    expected = [tf.nest.flatten(batch) for batch in make_loader(**options, num_workers=0)]
    assert as_bytes(plain(tf.nest.flatten(b)) for b in batches) == as_bytes(map(tuple, expected))
    assert max(ahead) > 0, "No group has formed."


@pytest.mark.parametrize("capacity", [6, 13])
def test_groups_are_no_further_ahead_than_capacity(make_dataset, log, capacity):
    def load(item):
        log.add(item)
        return np.zeros(600_000, np.uint8)

    dataset = make_dataset(range(100), load, batch_size=1, capacity=capacity)
    most_ahead = 0
    for step, (_, ahead) in enumerate(read_slowly(dataset)):
        assert max(log.numbers()) <= step + capacity
        most_ahead = max(most_ahead, ahead)
    assert most_ahead > 0, "No group has formed."


@pytest.mark.parametrize("collate", [None, tfmpload.Pad()], ids=["rows", "pad"])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_the_dtypes_of_ml_dtypes_cross_too(make_dataset, name, collate):
    dtype, varies = getattr(ml_dtypes, name), collate is not None
    dataset = make_dataset(
        range(400), lambda i: np.ones(3 + varies * (i // 30), dtype), batch_size=4, collate=collate
    )
    sums = [np.asarray(batch).astype(float).sum() for batch in dataset]
    assert (len(sums), sum(sums)) == (100, sum(3 + varies * (i // 30) for i in range(400)))


def test_batches_of_an_unknown_rank_cross_as_they_are(make_dataset):
    shapes = [(2,) * (item // 25) for item in range(100)]
    signature = tf.TensorSpec(None, tf.float64)
    dataset = make_dataset(shapes, np.ones, batch_size=None, output_signature=signature)
    assert [batch.shape for batch in dataset] == shapes
