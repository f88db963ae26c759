"""Exceptions in the user's code, and wrong arguments."""

import pickle
import threading

import numpy as np
import pytest

import tfmpload


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("collate", [None, np.stack])
@pytest.mark.parametrize("kind", [ValueError, StopIteration, SystemExit])
def test_an_exception_arrives_in_batch_order_with_item_and_traceback(
    make_loader, num_workers, collate, kind
):
    def decode(name):
        if name in ("9.jpg", "10.jpg", "13.jpg"):
            raise kind("broken file")
        return 1

    names = [f"{i}.jpg" for i in range(20)]
    loader = make_loader(names, decode, batch_size=4, collate=collate, num_workers=num_workers)
    batches = []
    with pytest.raises(tfmpload.SampleError) as caught:
        batches.extend(loader)
    error = caught.value
    assert len(batches) == loader.batch_idx == 2
    assert (error.index, error.item, error.epoch) == (9, "9.jpg", 0)
    assert "in decode" in error.traceback
    assert f"sample 9 ('9.jpg') raised {kind.__name__}: broken file" in str(error)
    assert error.traceback.strip() in str(error)
    assert isinstance(error.__cause__, kind) == (num_workers == 0)
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_the_item_of_a_custom_source_comes_from_the_worker(make_loader):
    class Source:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"id": index}

    with pytest.raises(tfmpload.SampleError, match=r"sample 2 \({'id': 2}\)") as caught:
        list(make_loader(Source(), lambda item: 1 / (item["id"] - 2), batch_size=2))
    assert caught.value.item == {"id": 2}


def test_the_bad_item_is_found_when_load_takes_batches(make_loader):
    def load(items):
        return [1 / (item - 6) for item in items]

    with pytest.raises(tfmpload.SampleError, match="ZeroDivisionError") as caught:
        list(make_loader(range(12), load, batch_size=4, load_batches=True))
    assert caught.value.index == caught.value.item == 6


@pytest.mark.parametrize(
    "way", [{"collate": lambda samples: 1 / 0}, {"load": lambda items: 1 / 0, "load_batches": True}]
)
def test_a_fault_of_the_whole_batch_names_all_its_samples(make_loader, way):
    with pytest.raises(tfmpload.SampleError, match=r"batch of samples \[0, 1, 2\]") as caught:
        list(make_loader(range(12), batch_size=3, **way))
    assert caught.value.index == [0, 1, 2]


@pytest.mark.parametrize(
    ("source", "kind", "words"),
    [
        ([], ValueError, "source is empty"),
        ({}, ValueError, "source is empty"),
        (map(str, range(3)), TypeError, r"list\(source\)"),
        ({1, 2}, TypeError, r"len\(\) and \[i\]"),
        (np.float32(1), TypeError, r"len\(\) and \[i\]"),
        ("images/", TypeError, "sorted list of its files"),
        (([1, 2], [1]), ValueError, r"equally long.*\{0: 2, 1: 1\}"),
        ({"x": [1, 2], "y": "ab"}, TypeError, r"source\['y'\] is a str"),
    ],
)
def test_a_source_that_wont_do_is_refused_with_the_remedy(source, kind, words):
    with pytest.raises(kind, match=words):
        tfmpload.Loader(source, batch_size=2)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2.0}, TypeError, "batch_size must be an integer"),
        ({"batch_size": True}, TypeError, "batch_size must be an integer"),
        ({"batch_size": 9, "drop_remainder": True}, ValueError, "smaller batch_size"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"capacity": 0}, ValueError, "capacity"),
        ({"seed": -1}, ValueError, "seed"),
        ({"seed": "a"}, TypeError, "seed"),
        ({"shuffle": 1000}, TypeError, "shuffle must be True or False"),
        ({"load": 3}, TypeError, "load must be a function"),
        ({"load": "load.py"}, ValueError, "file.py:name"),
        ({"load": "missing.py:load"}, ValueError, "missing.py, which doesn't exist"),
        ({"setup": 3}, TypeError, "setup must be a function"),
        ({"load_batches": True}, ValueError, "needs a load function"),
        (
            {"load_batches": True, "load": list, "batch_size": None},
            ValueError,
            "needs a batch_size",
        ),
        ({"collate": list, "batch_size": None}, ValueError, "make the batch in load"),
        ({"shard": (2, 2)}, ValueError, "index below the count"),
        ({"shard": 1}, TypeError, "pair"),
        ({"shard": (0, 2), "shuffle": True}, ValueError, "explicit seed"),
        ({"threads_per_worker": 0}, ValueError, "threads_per_worker"),
        ({"retries": -1}, ValueError, "retries"),
        ({"on_error": "skip"}, ValueError, "'raise', 'replace', 'drop'"),
        ({"on_error": "drop", "drop_remainder": True}, ValueError, "on_error='replace'"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(options, kind, words):
    with pytest.raises(kind, match=words):
        tfmpload.Loader(range(4), **{"batch_size": 2, **options})


def test_code_that_cant_be_pickled_is_named_with_the_remedy(make_loader):
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"(?s)^load can't be sent.*lock.*setup\(\)"):
        make_loader(range(4), lambda i: lock.locked(), batch_size=2).start()
    with pytest.raises(TypeError, match=r"^source can't be sent"):
        make_loader([lock], batch_size=2).start()


def test_a_bad_item_that_is_alone_in_its_batch_is_replaced_with_load_batches(make_loader):
    def load(items):
        return [item + 0 // (item - 4) for item in items]

    loader = make_loader(range(5), load, batch_size=2, load_batches=True, on_error="replace")
    assert list(loader)[-1][0] in range(4)
    assert [error.index for error in loader.errors] == [4]
