"""What `make_dataset` promises to tf.data.

Each `load` is a lambda or a local function, and uses none of this module's own functions: those
would make the workers import this module, and TensorFlow with it.
"""

import collections
import importlib.util
import json
import os
import sys
import warnings

import numpy as np
import pytest
import tensorflow as tf
from optional import needs_torch
from support import in_shared_memory

import tfmpload

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# A mismatch may be found when the dataset is made, or when it is read.
REFUSED = (tfmpload.Error, TypeError, ValueError, tf.errors.OpError)


def spec(dtype, *sample_shape):
    return tf.TensorSpec((None, *sample_shape), dtype)


def to_lists(batch):
    return tf.nest.map_structure(lambda tensor: tensor.numpy().tolist(), batch)


def read(dataset):
    return [to_lists(batch) for batch in dataset]


# For each kind of sample: its load, its element_spec, and the batch of the items 1 and 2.
KINDS = {
    "array": (lambda i: np.full((1, 2), i, np.uint8), spec(tf.uint8, 1, 2), [[[1, 1]], [[2, 2]]]),
    "pair": (
        lambda i: (np.array([i], np.float64), i),
        (spec(tf.float64, 1), spec(tf.int64)),
        ([[1.0], [2.0]], [1, 2]),
    ),
    "weighted pair": (
        lambda i: (np.array([i], np.float16), i, i / 2),
        (spec(tf.float16, 1), spec(tf.int64), spec(tf.float32)),
        ([[1.0], [2.0]], [1, 2], [0.5, 1.0]),
    ),
    "nested dicts": (
        lambda i: {"z": i, "a": {"y": -i, "b": i / 2}},
        {"z": spec(tf.int64), "a": {"y": spec(tf.int64), "b": spec(tf.float32)}},
        {"z": [1, 2], "a": {"y": [-1, -2], "b": [0.5, 1.0]}},
    ),
    "list of inputs": (
        lambda i: ([np.full(1, i, np.int32), np.full(1, -i, np.int32)], i),
        ((spec(tf.int32, 1), spec(tf.int32, 1)), spec(tf.int64)),
        (([[1], [2]], [[-1], [-2]]), [1, 2]),
    ),
    "lists of numbers and of strings": (
        lambda i: ([i, -i], [i / 2], ["a", "b" * i]),
        (spec(tf.int64, 2), spec(tf.float32, 1), spec(tf.string, 2)),
        ([[1, -1], [2, -2]], [[0.5], [1.0]], [[b"a", b"b"], [b"a", b"bb"]]),
    ),
    "strings and bytes": (
        lambda i: ("é" * i, b"\xff" + b"\0" * i),
        (spec(tf.string), spec(tf.string)),
        (["é".encode(), "éé".encode()], [b"\xff\0", b"\xff\0\0"]),
    ),
    "scalars": (
        lambda i: (i == 1, np.int16(i), np.float64(i / 10)),
        (spec(tf.bool), spec(tf.int16), spec(tf.float64)),
        ([True, False], [1, 2], [0.1, 0.2]),
    ),
}


@pytest.mark.parametrize(("load", "element_spec", "batch"), KINDS.values(), ids=KINDS)
def test_signature_is_inferred_and_values_arrive(make_dataset, load, element_spec, batch):
    dataset = make_dataset([1, 2] * 3, load, batch_size=2)
    assert dataset.element_spec == element_spec
    assert read(dataset) == [batch] * 3


def test_named_tuples_keep_their_fields(make_dataset):
    Sample = collections.namedtuple("Sample", "x label")
    dataset = make_dataset([1, 2], lambda i: Sample(i / 2, i), batch_size=2)
    assert dataset.element_spec._asdict() == {"x": spec(tf.float32), "label": spec(tf.int64)}
    assert [batch._asdict() for batch in read(dataset)] == [{"x": [0.5, 1.0], "label": [1, 2]}]


@needs_torch
def test_torch_tensors_are_taken_as_arrays(make_dataset):
    def load(i):
        import torch

        return torch.full((2,), i, dtype=torch.float64), torch.tensor(i, dtype=torch.int32)

    dataset = make_dataset([1, 2], load, batch_size=2, num_workers=1)
    assert dataset.element_spec == (spec(tf.float64, 2), spec(tf.int32))
    assert read(dataset) == [([[1.0, 1.0], [2.0, 2.0]], [1, 2])]


@pytest.mark.parametrize(
    ("options", "rows", "batches"),
    [
        ({"num_workers": 0}, None, [[0, 1], [2, 3], [4]]),
        ({"drop_remainder": True}, 2, [[0, 1], [2, 3]]),
    ],
)
def test_batch_dimension_is_static_only_with_drop_remainder(make_dataset, options, rows, batches):
    dataset = make_dataset(range(5), batch_size=2, **options)
    assert dataset.element_spec == tf.TensorSpec([rows], tf.int64)
    assert len(dataset) == len(batches)
    assert read(dataset) == batches


def test_a_ready_loader_is_used_as_it_is():
    with tfmpload.Loader(range(3), lambda i: -i, batch_size=2, num_workers=1) as loader:
        dataset = tfmpload.make_dataset(loader)
        assert isinstance(dataset, tf.data.Dataset)
        assert dataset.loader is loader
        assert read(dataset) == [[0, -1], [-2]]
        assert loader.epoch == 1


def test_options_beside_a_ready_loader_are_refused_not_ignored():
    loader = tfmpload.Loader(range(3), batch_size=2, num_workers=0)
    with pytest.raises((TypeError, ValueError), match="Loader"):
        tfmpload.make_dataset(loader, shuffle=True)


def test_none_in_output_signature_lets_a_dimension_vary_between_batches(make_dataset):
    signature = spec(tf.int32, None)
    dataset = make_dataset(
        [1, 1, 3, 3, 2],
        lambda length: np.arange(length, dtype=np.int32),
        batch_size=2,
        output_signature=signature,
    )
    assert dataset.element_spec == signature
    assert read(dataset) == [[[0], [0]], [[0, 1, 2], [0, 1, 2]], [[0, 1]]]


def test_a_shape_that_changes_between_batches_names_output_signature(make_dataset):
    with pytest.raises(REFUSED, match="output_signature") as caught:
        read(make_dataset([1, 1, 3, 3], lambda length: np.zeros(length), batch_size=2))
    assert "`generator` yielded" not in str(caught.value)  # TensorFlow's words name no remedy.


@pytest.mark.parametrize(
    ("sample", "signature", "named"),
    [
        (np.zeros(2, np.float64), spec(tf.float32, 2), "float64"),
        (np.zeros(2, np.uint8), spec(tf.float32, 2), "uint8"),
        (0.5, spec(tf.int32), "int32"),
        (300, spec(tf.uint8), "uint8"),
    ],
    ids=["wider array", "narrower array", "fraction", "overflow"],
)
def test_output_signature_never_casts_silently(make_dataset, sample, signature, named):
    with pytest.raises(REFUSED, match=named):
        read(make_dataset([0, 1], lambda _: sample, batch_size=2, output_signature=signature))


def test_python_numbers_take_the_dtype_of_output_signature(make_dataset):
    signature = (spec(tf.uint8), spec(tf.float32), spec(tf.float64))
    dataset = make_dataset(
        [1, 2] * 2, lambda i: (i, i, i / 10), batch_size=2, output_signature=signature
    )
    assert dataset.element_spec == signature
    assert read(dataset) == [([1, 2], [1.0, 2.0], [0.1, 0.2])] * 2


def test_stop_iteration_in_load_is_an_error_after_the_batches_before_it(make_dataset):
    def load(name):
        return next(iter([])) if name == "empty.txt" else name

    batches = iter(make_dataset(["a", "b", "c", "empty.txt", "e"], load, batch_size=2))
    assert to_lists(next(batches)) == [b"a", b"b"]
    with pytest.raises(tf.errors.OpError, match="StopIteration") as caught:
        next(batches)
    assert "empty.txt" in str(caught.value)


@pytest.mark.parametrize("cached", [False, True], ids=["list", "cache"])
def test_every_batch_can_be_kept(make_dataset, cached):
    dataset = make_dataset(
        range(400), lambda i: np.full(20_000, i, np.int32), batch_size=2, capacity=2
    )
    if cached:
        dataset = dataset.cache()
    first, second = list(dataset), list(dataset)
    expected = np.broadcast_to(np.arange(400)[:, None], (400, 20_000))
    assert np.array_equal(np.concatenate(first), expected)
    assert np.array_equal(np.concatenate(second), expected)


@linux_only
def test_tensors_wrap_the_memory_that_the_workers_wrote(make_dataset):
    def load(i):
        return np.full((223, 223, 3), i, np.uint8), np.full((224, 224, 3), i, np.float32)

    dataset = make_dataset(range(50), load, batch_size=5)
    assert sum(1 for _ in dataset) == 10  # The layout of a batch is known after this pass.
    shared = [in_shared_memory(odd_sized) and in_shared_memory(x) for odd_sized, x in dataset]
    assert shared == [True] * 10


@pytest.fixture
def shuffled(make_dataset):
    return make_dataset(range(15), batch_size=4, shuffle=True, seed=0)


@pytest.fixture
def epochs():
    """The first two epochs of `shuffled`."""
    loader = tfmpload.Loader(range(15), batch_size=4, shuffle=True, seed=0, num_workers=0)
    return [[batch.tolist() for batch in loader] for _ in range(2)]


def test_a_look_at_the_first_batch_costs_nothing(shuffled, epochs):
    assert to_lists(next(iter(shuffled))) == epochs[0][0]
    assert [read(shuffled), read(shuffled)] == epochs


def test_status_is_exact_in_a_plain_loop(shuffled):
    statuses = [shuffled.loader.get_status() for _ in shuffled]
    positions = [(status["epoch"], status["batch_idx"]) for status in statuses]
    assert positions == [(0, 1), (0, 2), (0, 3), (1, 0)]


def test_status_is_exact_behind_a_plain_map(shuffled):
    assert [shuffled.loader.batch_idx for _ in shuffled.map(abs)] == [1, 2, 3, 0]


def test_no_autotuner_thread_can_hold_up_the_end_of_an_epoch(shuffled):
    tuned = shuffled.map(abs, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    assert tuned.options().autotune.enabled is False
    assert sorted(np.concatenate(list(tuned))) == list(range(15))


@pytest.mark.parametrize("num_workers", [0, 1], ids=["single", "grouped"])
def test_a_file_name_that_is_not_utf8_keeps_its_bytes(make_dataset, num_workers):
    names = [b"caf\xe9.jpg".decode("utf-8", "surrogateescape"), "é", b"\xff\0", "half \ud83d"]
    batches = iter(make_dataset(names, batch_size=3, num_workers=num_workers))
    assert to_lists(next(batches)) == [b"caf\xe9.jpg", "é".encode(), b"\xff\0"]
    with pytest.raises(tf.errors.OpError, match=r"'half .ud83d', with half a surrogate pair"):
        next(batches)


def test_an_older_dataset_never_casts_the_batches_of_a_newer_signature(make_loader):
    loader = make_loader([1, 2, 300], batch_size=3)
    older = tfmpload.make_dataset(loader, output_signature=spec(tf.uint8))
    newer = tfmpload.make_dataset(loader, output_signature=spec(tf.int32))
    with pytest.raises(tf.errors.OpError, match="another output_signature"):
        list(older)
    assert loader.epoch == 0
    assert read(tfmpload.make_dataset(loader)) == read(newer) == [[1, 2, 300]]


def test_the_pass_after_set_status_is_the_rest_of_the_epoch(shuffled, epochs):
    next(iter(shuffled))
    shuffled.loader.set_status(json.loads(json.dumps(shuffled.loader.get_status())))
    assert to_lists(next(iter(shuffled))) == epochs[0][1]
    assert [read(shuffled), read(shuffled)] == [epochs[0][1:], epochs[1]]


@linux_only
def test_a_script_without_a_main_guard_gets_light_workers_without_tensorflow(run_script):
    result = run_script(
        """
        import json, os, sys
        import numpy as np, psutil, tensorflow as tf
        import tfmpload

        def load(i):
            heavy = "tensorflow" in sys.modules or "keras" in sys.modules
            return np.float32(i) * SCALE, heavy, os.getpid()

        SCALE = np.float32(2)
        dataset = tfmpload.make_dataset(range(40), load, batch_size=4, num_workers=2)
        values, heavy, pids = (tf.concat(column, 0).numpy().tolist() for column in zip(*dataset))
        private = [psutil.Process(pid).memory_full_info().uss for pid in set(pids)]
        print(json.dumps({"values": values, "heavy": any(heavy), "private": max(private)}))
        """
    )
    report = json.loads(result.stdout)  # A second run of the script would print a second report.
    assert report["values"] == list(range(0, 80, 2))
    assert not report["heavy"]
    assert report["private"] < 40e6


@pytest.mark.parametrize("importer", ["load", "its module"])
def test_tensorflow_in_workers_runs_without_gpus_and_warns_once(
    make_dataset, importer, tmp_path, monkeypatch
):
    def load(i):
        import tensorflow

        return tensorflow.square(i).numpy(), os.environ["CUDA_VISIBLE_DEVICES"] in ("", "-1")

    if importer == "its module":
        (tmp_path / "imports_tensorflow.py").write_text(
            "import os, tensorflow\n"
            "def load(i):\n"
            "    return i * i, os.environ['CUDA_VISIBLE_DEVICES'] in ('', '-1')\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        load = importlib.import_module("imports_tensorflow").load
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset = make_dataset(range(4), load, batch_size=2, num_workers=1 + (importer == "load"))
        batches = read(dataset) + read(dataset)
    assert batches == [([0, 1], [True, True]), ([4, 9], [True, True])] * 2
    assert sum("TensorFlow" in str(warning.message) for warning in caught) == 1
    assert "CUDA_VISIBLE_DEVICES" not in os.environ
