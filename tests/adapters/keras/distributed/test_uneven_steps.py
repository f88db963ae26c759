"""On several devices and processes, every step is that of one device with the global batch."""

import logging
import time

import keras
import numpy as np
import pytest
import trainers
from optional import needs_posix, needs_torch
from trainers import distribution, whole

import tfmpload
from tfmpload import Loader, Stream, for_keras

pytestmark = [needs_posix, pytest.mark.timeout(300)]
BACKENDS = ["jax", pytest.param("torch", marks=needs_torch)]
GLOBAL, RATE = 8, 0.1
START = np.float32([[0.5, -1], [0.25, 2], [1, 0]])


def sample(item):
    return np.float32(np.cos([item, 2 * item, 3])), np.float32([item % 3, 1]), np.float32(item % 4)


class LabelSum(keras.metrics.Sum):
    """Unlike a mean, it shows if every sample counts twice."""

    def update_state(self, labels, outputs, sample_weight=None):
        super().update_state(labels)


def linear(**options):
    dense = keras.layers.Dense(2, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((3,)), dense])
    metrics = {
        "metrics": ["mae", LabelSum(name="sum")],
        "weighted_metrics": [keras.metrics.MeanAbsoluteError("weighted")],
    }
    model.compile(keras.optimizers.SGD(RATE), "mse", **metrics, **options)
    return model


def check(model, data, length, bad=()):
    """Against NumPy, with the global batches in their order."""
    batches = [range(at, min(at + GLOBAL, length)) for at in range(0, length, GLOBAL)]
    batches = list(filter(None, ([i for i in each if i not in bad] for each in batches)))
    x, y, weights = map(np.array, zip(*map(sample, range(length)), strict=True))
    kept, kernel, losses = np.concatenate(batches), START.astype(float), []
    model.set_weights([START])
    errors = (x @ kernel - y)[kept]
    assert model.predict(data, verbose=0) == pytest.approx(errors + y[kept], abs=1e-5)
    assert model.evaluate(data, verbose=0, return_dict=True) == pytest.approx(
        {
            "loss": np.mean(np.mean(errors**2, 1) * weights[kept]),
            "mae": np.mean(abs(errors)),
            "sum": y[kept].sum(),
            "weighted": np.average(np.mean(abs(errors), 1), weights=weights[kept]),
        },
        rel=1e-5,
    )
    for rows in batches * 2:
        errors = x[rows] @ kernel - y[rows]
        losses += list(np.mean(errors**2, 1) * weights[rows])
        kernel -= RATE * x[rows].T @ (errors * weights[rows, None]) / len(rows)
    history = model.fit(data, epochs=2, verbose=0, shuffle=False).history
    assert history["loss"] == pytest.approx(np.reshape(losses, (2, -1)).mean(1), rel=1e-5)
    assert whole(model.weights[0]) == pytest.approx(kernel, abs=1e-5)
    return whole(model.weights[0]).tolist()


def every_last_step(kind, shards, sizes):
    def data(source, bad=(), **options):
        def load(item):
            if item in bad:
                raise OSError("It is damaged.")
            return sample(item)

        options = {"num_workers": 0, "on_error": "drop" if bad else "raise", **options}
        return for_keras(Loader(source, load, batch_size=GLOBAL // shards, **options))

    logging.disable(logging.WARNING)
    with distribution(kind):
        model = linear()
        found = [check(model, data(range(GLOBAL + size)), GLOBAL + size) for size in sizes]
        found.append(check(model, data(range(3)), 3))
        found.append(check(model, data(Stream([0, 1], lambda n: range(9 * n, 9 + 8 * n))), 17))
        # One sample, a shard's first batch, a whole global batch, and the epoch's last.
        for bad in [{5}, {0, 1, 2, 3}, {*range(8, 16), 16}]:
            found.append(check(model, data(range(17), bad), 17, bad))
        found.append(check(model, data(lambda: range(17), {0, 1, 2, 3, 9}), 17, {0, 1, 2, 3, 9}))
        (excluding := data(range(17))).loader.exclude([4, 5, 6, 7, 9])
        found.append(check(model, excluding, 17, {4, 5, 6, 7, 9}))
        found.append(check(linear(steps_per_execution=2), data(range(21), {9}), 21, {9}))
    return found


@pytest.mark.parametrize(
    ("backend", "kind", "count", "devices", "shards", "sizes"),
    [
        ("jax", "data", 1, 4, 1, [1, 6]),
        ("jax", "data", 2, 2, 2, range(1, 9)),
        ("jax", "batch 2 model 2", 2, 2, 2, range(1, 9)),
        ("jax", "model 2 batch 2", 2, 2, 1, [1, 2]),
        pytest.param("torch", "plain", 2, 1, 2, range(1, 9), marks=needs_torch),
        pytest.param("torch", "data", 4, 1, 4, range(1, 9), marks=needs_torch),
        pytest.param("torch", "batch 2 model 2", 4, 1, 2, [1, 2, 3], marks=needs_torch),
    ],
    ids=lambda value: "" if isinstance(value, (range, list)) else str(value),
)
def test_a_step_of_any_size_is_that_of_one_device(launch, kind, count, devices, shards, sizes):
    first, *others = launch(every_last_step, kind, shards, [*sizes], count=count, devices=devices)
    assert isinstance(first, list) and all(each == first for each in others)


def other_models_and_data():
    def data(source, load=sample, **options):
        return for_keras(Loader(source, load, batch_size=4, num_workers=0, **options))

    keras.distribution.set_distribution(keras.distribution.DataParallel())
    keras.utils.set_random_seed(0)
    model, shard = linear(), (trainers.RANK, trainers.COUNT)
    for length in (9, 13):
        dataset = tfmpload.make_dataset(
            range(length), sample, batch_size=4, shard=shard, num_workers=0
        )
        check(model, dataset.map(lambda *batch: batch), length)
    check(linear(run_eagerly=True), data(range(11)), 11)

    normalizing = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(2)])
    normalizing.compile("sgd", "mse")
    normalizing.fit(data(range(17)), validation_data=data(range(9)), verbose=0)
    weights = np.concatenate([each.ravel() for each in normalizing.get_weights()])
    assert np.isfinite(weights).all()

    if keras.backend.backend() == "torch":  # One process predicts by itself.
        alone = data(range(3), shard=(0, 1))
        assert trainers.RANK or len(model.predict(alone, verbose=0)) == 3
    else:  # The shards' batches must then have one shape.
        padded = data(range(7), lambda item: np.ones(item + 1, "f"), collate=tfmpload.Pad(-1))
        found = keras.Sequential([keras.layers.Identity()]).predict(padded, verbose=0)
        assert found.tolist() == (2 * np.tri(7) - 1).tolist()
    return weights.tolist()


@pytest.mark.parametrize("backend", BACKENDS)
def test_so_it_is_with_make_dataset_and_other_models(launch):
    one, other = launch(other_models_and_data)
    assert isinstance(one, list) and one == other


def tagged(item):
    tokens = np.int32([1 + item % 4] * (1 + item % 3) + [0] * 3)[:4]
    return tokens, np.float32(np.cos([[item]] * 4)), np.full(4, 1 + item % 5, "f")


def losses_of(reduction, batches):
    """Those of `evaluate` and `fit` with a mask and weights, and the weights after that."""
    embedding = keras.layers.Embedding(5, 1, "ones", mask_zero=True)
    model = keras.Sequential([keras.Input((4,), dtype="int32"), embedding])
    model.compile(keras.optimizers.SGD(0.01), keras.losses.MeanSquaredError(reduction))
    found = [model.evaluate(batches(), verbose=0)]
    found += model.fit(batches(), verbose=0, shuffle=False).history["loss"]
    return found + model.get_weights()[0].ravel().tolist()


def every_reduction():
    size = GLOBAL // trainers.COUNT
    return [
        value
        for reduction in ("sum_over_batch_size", "sum", "mean_with_sample_weight")
        for length in (9, 13)
        for value in losses_of(
            reduction,
            lambda n=length: for_keras(Loader(range(n), tagged, batch_size=size, num_workers=0)),
        )
    ]


@pytest.mark.parametrize("backend", [pytest.param("torch", marks=needs_torch)])
def test_a_loss_that_is_no_mean_over_rows_is_that_of_one_device(launch):
    [alone], (one, other) = launch(every_reduction, count=1), launch(every_reduction)
    assert one == other == pytest.approx(alone, rel=1e-5)


def orders():
    rank, is_torch = trainers.RANK, keras.backend.backend() == "torch"
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    np.random.seed(rank)

    def data(source, load=lambda item: item, **options):
        def as_sample(item):
            return (np.float32([load(item)]),) * 2

        return for_keras(
            Loader(source, as_sample, **{"batch_size": 2, "num_workers": 0, **options})
        )

    def seen(source, *others, **options):
        return model.predict(data(source, *others, **options), verbose=0).ravel().tolist()

    def refused(message, source, *others, **options):
        with pytest.raises((tfmpload.Error, ValueError), match=message):
            model.fit(data(source, *others, **options), verbose=0, shuffle=False)
        assert model.get_weights()[0].tolist() == [[1]]

    def damaged(item):
        return item // (item != 7)

    def flaky(part):
        yield from range(4 * part, 4 * part + 4 - (part == rank == 1))

    def stamped():
        return [(n, time.time(), f"/disk{rank}/{n}.jpg") for n in range(9)]

    items = list(range(9))
    shuffled = seen(range(9), shuffle=True)
    assert sorted(shuffled) == items != shuffled
    assert seen(range(9), seed=rank) == seen(stamped, lambda item: item[0]) == items
    assert seen(range(9), sampler=lambda _: items[::-1]) == items[::-1]
    large = seen(lambda: [np.full(9000, n) for n in items * 9], np.max, num_workers=1)
    assert large == items * 9
    assert seen(range(rank, 8, 2), shard=(0, 1)) == list(range(rank, 8, 2))

    refused("would overlap", range(9), shuffle=True, seed=rank)
    refused("its length", range(rank, 9, 2))
    refused("other rows", np.arange(rank, 8, 2))
    refused("file names", Stream(["a", "b"][:: 1 - 2 * rank], lambda _: items))
    refused("other items", lambda: items[rank:8:2])
    refused("other items", lambda: items[:: 1 - 2 * rank])
    refused("other items", Stream(range(3), flaky))
    refused("another order", range(8), sampler=lambda _: items[rank:8:2])
    refused("different batch sizes", range(9), batch_size=2 + rank)
    refused("Leave out shard", range(9), shard=(0, 2))
    refused("same batches", range(1, 9), shard=(0, 1))
    refused("same steps", range(rank, 9, 2), shard=(0, 1))
    refused("ZeroDivisionError", range(9), damaged)
    with pytest.raises(ValueError, match="make_dataset needs a shard"):
        model.fit(tfmpload.make_dataset(range(9), batch_size=2), shuffle=False)
    with pytest.raises(tfmpload.Error, match="must make the same calls"):
        both = data(range(9))
        (model.evaluate if rank else model.predict)(both, verbose=0)

    begun = Loader(range(9), batch_size=2, num_workers=0)
    begun.get_batch()
    begun.set_status(begun.get_status())
    assert for_keras(begun).loader.get_batch().tolist() == [2 + 2 * rank, 3 + 2 * rank]

    if is_torch:
        from torch.utils.data import BatchSampler, DistributedSampler

        sampler = DistributedSampler(range(9))
        assert sorted(seen(range(9), sampler=sampler)) == items
        refused("split that part again", range(9), sampler=BatchSampler(sampler, 2, False))
        refused("split that part again", range(9), sampler=sampler, shard=(rank, 2), seed=0)

        class Unsynced(keras.Sequential):
            def train_step(self, batch):
                self.zero_grad()
                self(batch[0]).sum().backward()
                self.optimizer.apply([each.value.grad for each in self.weights], self.weights)
                return {}

        unsynced = Unsynced([keras.Input((1,)), keras.layers.Dense(1)])
        unsynced.compile("sgd")
        with pytest.raises(tfmpload.Error, match="ddp_model"):
            unsynced.fit(data(range(9)), verbose=0)
    return shuffled


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_processes_share_one_order_or_all_raise(launch):
    one, other = launch(orders)
    assert isinstance(one, list) and one == other


def test_on_tensorflow_a_shard_without_rows_does_not_reach_batch_normalization(make_dataset):
    model = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(2)])
    model.compile("sgd", "mse", run_eagerly=True)

    def fit(length, **options):
        options |= {"batch_size": 4, "shard": (1, 2), "num_workers": 0}
        model.fit(make_dataset(range(length), sample, **options), verbose=0, shuffle=False)

    with pytest.raises(ValueError, match="drop_remainder=True"):
        fit(9)
    fit(10)
    fit(9, drop_remainder=True)
    assert all(np.isfinite(each).all() for each in model.get_weights())
