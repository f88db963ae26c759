"""Each loader's pipeline: shuffled and endless, and either packed tokens or batches of ids."""

import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import grain
import numpy as np
import torch
import zephon
from absl import flags
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

import tfmpload
from benchmarks.streams.corpus import (
    LENGTH,
    ROWS,
    SMALL_BATCH,
    WINDOW,
    identify,
    packed,
    read,
)

Tokenize = Callable[[Any], np.ndarray] | None  # None: the job is batches of ids.


class Pipeline(NamedTuple):
    batches: Callable[[], Iterator[Any]]
    save: Callable[[], Any] | None = None
    restore: Callable[[Any], object] | None = None  # Before `batches`.


def ours(
    files: list[str], tokenize: Tokenize, *, workers: int, as_dataset: bool = False
) -> Pipeline:
    loader = tfmpload.Loader(
        tfmpload.Stream(files, read, endless=True),
        tokenize or identify,
        collate=tokenize and tfmpload.Pack(LENGTH),
        batch_size=ROWS if tokenize else SMALL_BATCH,
        shuffle=True,
        seed=0,
        num_workers=workers,
    )
    batches = tfmpload.make_dataset(loader) if as_dataset else loader
    return Pipeline(batches.__iter__, loader.get_status, loader.set_status)


def by_hand(files: list[str], tokenize: Tokenize) -> Iterator[Any]:
    records = itertools.chain.from_iterable(map(read, itertools.cycle(files)))
    windows = iter(lambda: list(itertools.islice(records, WINDOW // 2)), [])
    shuffled = itertools.chain.from_iterable(random.sample(each, len(each)) for each in windows)
    if tokenize:
        return packed(map(tokenize, shuffled))
    return (np.fromiter(map(identify, shuffled), int, SMALL_BATCH) for _ in itertools.count())


class _Files(torch.utils.data.IterableDataset):
    def __init__(self, files: list[str], tokenize: Tokenize) -> None:
        self.files, self.tokenize = files, tokenize

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        own = self.files[worker.id :: worker.num_workers] if worker else self.files
        return by_hand(own, self.tokenize)


def _data_loader(dataset: Any, workers: int) -> Any:
    """Without a conversion to tensors, a small batch crosses as a pickle, which is quicker."""
    ahead = 8 if workers else None
    return torch.utils.data.DataLoader(
        dataset, None, num_workers=workers, prefetch_factor=ahead, collate_fn=_unchanged
    )


def _unchanged(batch: Any) -> Any:
    return batch


def torch_loader(files: list[str], tokenize: Tokenize, *, workers: int) -> Pipeline:
    return Pipeline(_data_loader(_Files(files, tokenize), workers).__iter__)


class _GrainFile(grain.IterDataset):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def __iter__(self) -> Any:
        return _GrainLines(self.path)


class _GrainLines(grain.DatasetIterator):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path
        self.set_state({"count": 0})

    def __next__(self) -> Any:
        self.count += 1
        return next(self.records)

    def get_state(self) -> dict[str, int]:
        return {"count": self.count}

    def set_state(self, state: dict[str, int]) -> None:
        self.count = state["count"]
        self.records = itertools.islice(read(self.path), self.count, None)


def _as_dict(tokenize: Any, record: Any) -> dict[str, np.ndarray]:
    return {"tokens": tokenize(record)}


def grain_loader(files: list[str], tokenize: Tokenize, *, workers: int, cycle: int) -> Pipeline:
    flags.FLAGS.mark_as_parsed()
    extra = grain.experimental
    parts = grain.MapDataset.source(files).shuffle(seed=0).repeat().map(_GrainFile)
    dataset = extra.InterleaveIterDataset(parts, cycle_length=cycle, iter_buffer_size=64)
    dataset = extra.WindowShuffleIterDataset(dataset, window_size=WINDOW // max(workers, 1), seed=0)
    if tokenize:
        dataset = dataset.map(partial(_as_dict, tokenize))
        dataset = extra.ConcatThenSplitIterDataset(dataset, length_struct={"tokens": LENGTH})
        dataset = dataset.batch(ROWS)
    else:
        dataset = dataset.map(identify).batch(SMALL_BATCH, batch_fn=np.array)
    options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=8)
    iterator = iter(dataset.mp_prefetch(options) if workers else dataset)
    return Pipeline(lambda: iterator, iterator.get_state, iterator.set_state)


class _Batched(torch.utils.data.IterableDataset):
    """Hugging Face splits its shards among torch's workers by itself."""

    def __init__(self, dataset: Any, tokenize: Tokenize) -> None:
        self.dataset, self.tokenize = dataset, tokenize

    def __iter__(self) -> Iterator[Any]:
        if self.tokenize:
            return packed(map(self.tokenize, self.dataset))
        return (np.array(batch["id"]) for batch in self.dataset.iter(SMALL_BATCH))


def hugging_face(files: list[str], tokenize: Tokenize, *, workers: int) -> Pipeline:
    datasets.config.HF_HUB_OFFLINE = True  # It would report the download of its JSON reader.
    cache = str(Path(files[0]).parent.with_name("cache"))
    options = {"split": "train", "streaming": True, "cache_dir": cache}
    dataset = datasets.load_dataset("json", data_files=files, **options)
    buffer = WINDOW // max(workers, 1)
    dataset = dataset.shuffle(0, buffer_size=buffer, max_buffer_input_shards=1).repeat(None)
    batches = _data_loader(_Batched(dataset, tokenize), workers).__iter__
    if workers:  # Its state is then in the workers.
        return Pipeline(batches)
    return Pipeline(batches, dataset.state_dict, dataset.load_state_dict)


def _as_ids(tokenize: Any, record: Any) -> dict[str, np.ndarray]:
    return {"input_ids": tokenize(record)}


def zephon_loader(files: list[str], tokenize: Tokenize, *, runner: str, workers: int) -> Pipeline:
    folder = Path(files[0]).parent
    source = StaticMixtureWorkSource(
        [Dataset.from_path("data", str(folder))],
        {"data": 1.0},
        shuffle_block_size=WINDOW,
        exhausted_policy="repeat",
    )
    pipeline = zephon.Pipeline(source)
    if tokenize:
        pipeline = pipeline.map_transform(partial(_as_ids, tokenize), parallelism=workers)
        pipeline = pipeline.pack_flat(LENGTH, algorithm="wrap")
    cache = {"cache": {"enabled": False, "root": str(folder.with_name("cache"))}}
    pipeline = pipeline.batch(ROWS if tokenize else SMALL_BATCH)
    pipeline = pipeline.options(runner=runner, io_options=cache, auto_validation="off")
    return Pipeline(pipeline.__iter__, pipeline.checkpoint, pipeline.restore)
