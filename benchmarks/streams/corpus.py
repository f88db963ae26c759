"""The files that every loader reads, and the work that is done on their records."""

import functools
import gzip
import itertools
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")  # From Debian's package dict-gcide.
FILES, WINDOW = 16, 4096
ROWS, LENGTH = 8, 1024
SMALL_ITEMS, SMALL_BATCH = 400_000, 256

Record = dict[str, Any]


def write_texts(folder: Path) -> list[str]:
    """Real English, cut into documents of long-tailed lengths."""
    text = " ".join(gzip.decompress(DICTIONARY.read_bytes()).decode("latin-1").split())
    ends = np.cumsum(np.random.default_rng(0).lognormal(np.log(800), 1, 100_000).astype(int) + 1)
    spans = itertools.pairwise([0, *ends[ends < len(text)]])
    return _write(folder, [{"text": text[start:end]} for start, end in spans])


def write_small_items(folder: Path) -> list[str]:
    return _write(folder, [{"id": number} for number in range(SMALL_ITEMS)])


def _write(folder: Path, records: list[Record]) -> list[str]:
    folder.mkdir()
    paths = [folder / f"{number:02}.jsonl.gz" for number in range(FILES)]
    for number, path in enumerate(paths):
        lines = "".join(json.dumps(record) + "\n" for record in records[number::FILES])
        path.write_bytes(gzip.compress(lines.encode(), 6))
    return list(map(str, paths))


def read(path: str) -> Iterator[Record]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        yield from map(json.loads, lines)


@functools.cache
def tokenizer_file() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("openai-community/gpt2", "tokenizer.json")


@functools.cache
def _tokenizer(file: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(file).compile()


def tokenize(file: str, record: Record) -> np.ndarray:
    return np.array(_tokenizer(file).encode(record["text"]).ids, np.int32)


def identify(record: Record) -> int:
    return record["id"]


def busy(item: int) -> np.ndarray:
    """Takes 3 ms of CPU time, and holds the GIL."""
    end = time.thread_time() + 0.003
    while time.thread_time() < end:
        sum(range(300))
    return np.full(64, item, np.float32)


def packed(samples: Iterable[np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """Concatenates and splits, as one writes it by hand: without segments or positions."""
    held, count = [], 0
    for sample in samples:
        held.append(sample)
        count += len(sample)
        while count >= ROWS * LENGTH:
            joined = np.concatenate(held)
            yield {"tokens": joined[: ROWS * LENGTH].reshape(ROWS, LENGTH)}
            held, count = [joined[ROWS * LENGTH :]], count - ROWS * LENGTH
