"""Shards, and several trainers under tf.distribute."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_digits
from support import ROOT, as_bytes, noisy
from tensorflow.python.distribute.input_ops import auto_shard_dataset

EXAMPLE = ROOT / "examples" / "two_trainers.py"
SUMMARY = re.compile(r"Trainer \d: (\d+) steps, (\d+) of (\d+) samples right, (\d+) of them")


@pytest.mark.parametrize(("length", "count"), [(37, 3), (13, 2), (2, 5), (24, 2)])
def test_shards_put_together_are_the_unsharded_stream(make_loader, length, count):
    def stream(**options):
        options |= {"shuffle": True, "seed": 4, "num_workers": 0}
        return list(make_loader(range(length), noisy, **options))

    shards = [stream(batch_size=3, shard=(index, count)) for index in range(count)]
    steps = zip(*shards, strict=True)
    joined = [tuple(map(np.concatenate, zip(*parts, strict=True))) for parts in steps]
    assert as_bytes(joined) == as_bytes(stream(batch_size=3 * count))


def test_a_host_loads_only_its_own_samples(make_dataset, log):
    def load(item):
        log.add(item)
        return item

    dataset = make_dataset(range(13), load, batch_size=3, shard=(1, 2))
    assert [batch.tolist() for batch in dataset.as_numpy_iterator()] == [[3, 4, 5], [9, 10, 11], []]
    assert set(log.numbers()) == {3, 4, 5, 9, 10, 11}


def test_a_shard_with_no_rows_at_all_has_the_others_signature(make_dataset):
    def load(item):
        return {"image": np.zeros((4, 2), np.uint8), "name": "a"}

    first, last = (
        make_dataset([0], load, batch_size=3, shard=(index, 2), num_workers=1) for index in (0, 1)
    )
    assert last.element_spec == first.element_spec
    (batch,) = last
    assert (batch["image"].shape, batch["name"].shape) == ((0, 4, 2), (0,))


def test_tf_data_does_not_shard_a_second_time(make_dataset):
    def as_first_of_two_hosts_reads(dataset):
        return [batch.numpy().tolist() for batch in auto_shard_dataset(dataset, 2, 0)]

    dataset = make_dataset(range(8), lambda item: item, batch_size=2, shard=(0, 2), num_workers=0)
    assert as_first_of_two_hosts_reads(dataset) == [[0, 1], [4, 5]]
    assert as_first_of_two_hosts_reads(tf.data.Dataset.range(4).batch(2)) == [[0, 1]]


def test_mirrored_replicas_share_a_shard_and_survive_its_empty_batch(run_forked):
    run_forked("""
        import keras, numpy as np, tensorflow as tf, tfmpload

        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

        def load(item):
            return np.float32([item]), np.float32([1])

        dataset = tfmpload.make_dataset(range(17), load, batch_size=4, shard=(1, 2), num_workers=1)
        steps = [
            [part.numpy().ravel().tolist() for part in strategy.experimental_local_results(x)]
            for x, _ in strategy.experimental_distribute_dataset(dataset)
        ]
        assert steps == [[[4, 5], [6, 7]], [[12, 13], [14, 15]], [[], []]], steps

        with strategy.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("adam", "mse")
        history = model.fit(dataset, epochs=2, shuffle=False, verbose=0).history
        assert np.isfinite(history["loss"]).all(), history
        assert all(np.isfinite(weights).all() for weights in model.get_weights())
        assert model.optimizer.iterations.numpy() == 6
    """)


@pytest.mark.timeout(900)
def test_two_trainers_keep_step_count_each_sample_once_and_resume_exactly(run_script, tmp_path):
    def summaries(*arguments):
        found = SUMMARY.findall(run_script(EXAMPLE, *arguments).stdout)
        return [tuple(map(int, numbers)) for numbers in found]

    def model(folder, index):
        return keras.saving.load_model(tmp_path / folder / f"trainer{index}.keras")

    unbroken = summaries("unbroken")
    images, labels = load_digits(return_X_y=True)
    logits = model("unbroken", 0)((images[-577:] / 16).astype(np.float32))
    hits = int(np.sum(np.argmax(logits, axis=1) == labels[-577:]))
    assert hits > 0.8 * 577
    assert unbroken == [(75, hits, 577, 577)] * 2

    run_script(EXAMPLE, "broken", "--kill-at", 33, returncode=1)
    assert summaries("broken") == [(75 - 30, hits, 577, 577)] * 2
    expected = as_bytes(model("unbroken", 0).get_weights())
    for folder, index in [("unbroken", 1), ("broken", 0), ("broken", 1)]:
        assert as_bytes(model(folder, index).get_weights()) == expected
