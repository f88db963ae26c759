"""Every way of running gives what `num_workers=0` gives: batches, errors and statuses."""

import contextlib
import logging
import os
import random
import signal

import numpy as np
import pytest
import stream_cases
from support import as_bytes

import tfmpload

KINDS = ["rows", "text", "columns", "collate", "pad", "load_batches", "ready"]
KINDS += stream_cases.KINDS


def scenario(draw, kind):
    """The arguments of a loader with random sizes and faults."""
    if kind in stream_cases.KINDS:
        return stream_cases.scenario(draw, kind)[0]
    length = draw.choice([draw.randint(3, 40), draw.randint(200, 2500)])
    width = draw.choice([1, 3, 16, 5000])
    rate = draw.choice([0, 0, 0.003, 0.05])
    faults = {i: draw.choice(["raise", "dtype", "shape"]) for i in range(1, length)}
    faults = {i: fault for i, fault in faults.items() if draw.random() < rate}

    def array(item, size=width):
        if (fault := faults.get(item)) == "raise":
            raise ValueError(item)
        values = np.full(size + (fault == "shape"), item + np.random.rand())
        return values.astype("float64" if fault == "dtype" else "float32")

    def stack(samples):
        return np.stack([sample[:width] for sample in samples]).astype("float32"), np.random.rand()

    shards = draw.choice([1, 1, 2, 3])
    options = {
        "source": range(length),
        "batch_size": draw.choice([1, 2, 3, 8, 33]),
        "shuffle": draw.random() < 0.7,
        "seed": draw.randrange(100),
        "shard": (draw.randrange(shards), shards),
        "on_error": draw.choice(["raise", "replace", "drop"]),
        "max_errors": draw.choice([5, 1000, 1000]),
    }
    return (
        options
        | {
            "rows": {"load": lambda i: (array(i), i)},
            "text": {"load": lambda i: {"x": array(i), "name": f"é{i}", "tags": ["a", str(i)]}},
            "columns": {"source": (np.arange(length), np.ones((length, width), "uint8").cumsum(0))},
            "collate": {"load": array, "collate": stack},
            "pad": {
                "load": lambda i: (array(i, i % 19), ["w"] * (1 + i % 3)),
                "collate": tfmpload.Pad(),
            },
            "load_batches": {"load": lambda items: stack(map(array, items)), "load_batches": True},
            "ready": {"load": lambda i: (array(i)[None], [i]), "batch_size": None},
        }[kind]
    )


def plain(batch):
    """The same for a batch of arrays and for one of tensors."""
    if isinstance(batch, dict):
        return tuple(plain(batch[key]) for key in sorted(batch))
    if isinstance(batch, tuple):
        return tuple(map(plain, batch))
    array = np.asarray(batch)
    return array if array.dtype.kind != "O" else np.array([list(array.shape), *array.flat], object)


def history(data, loader, seed, kills):
    """All that a consumer sees who reads, seeks, starts over and skips what raises."""
    draw, seen, statuses, batches = random.Random(seed), [], [loader.get_status()], iter(data)
    for _ in range(12):
        for _ in range(draw.choice([1, 5, 30, 150])):
            try:
                seen.append(as_bytes([plain(next(batches))]))
            except StopIteration:
                seen.append("end")
                batches = iter(data)
                continue
            except Exception as error:  # tf.data keeps only the text.
                text = str(error).partition("SampleError: ")[2] or str(error)
                seen.append(text.partition("\n")[0])
                loader.skip_epoch()
                batches = iter(data)
                break
            statuses.append(loader.get_status())
        action = draw.choice(["seek", "rewind", "kill", "kill", "go on"])
        if action == "seek":
            loader.set_status(draw.choice(statuses[-draw.choice([1, 10, 1000]) :]))
        if action in ("seek", "rewind"):
            batches = iter(data)
        if action == "kill" and kills:
            for worker in loader.stats()["workers"][:1]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker["pid"], signal.SIGKILL)
            kills -= 1
    return seen, statuses, [(error.epoch, error.index) for error in loader.errors]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Epoch .* keeps being left")
@pytest.mark.parametrize("through", ["loader", "dataset"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(int(os.environ.get("TFMPLOAD_SEEDS", 2))))
def test_workers_change_no_byte_and_no_outcome(make_loader, caplog, seed, kind, through):
    caplog.set_level(logging.ERROR, "tfmpload")
    draw = random.Random(f"{seed} {kind} {through}")
    options = scenario(draw, kind)

    def run(**way):
        loader = make_loader(**options, **way)
        try:
            data = tfmpload.make_dataset(loader) if through == "dataset" else loader
        except tfmpload.SampleError as error:  # No signature can be inferred.
            return error.args
        return history(data, loader, seed, kills=2)

    way = {"num_workers": draw.randint(1, 3), "capacity": draw.choice([None, None, 1, 7, 40])}
    assert run(**way) == run(num_workers=0)
