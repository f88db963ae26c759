"""Streams from real libraries: the items that the script would get, and an exact resume."""

import contextlib
import gzip
import http.server
import io
import json
import threading

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pytest
import webdataset
from optional import needs_torch
from PIL import Image
from pyarrow import parquet

from tfmpload import Stream


@pytest.fixture
def check(make_loader, caplog):
    def check(source, load, expected, **options):
        """A worker reads the first half of an epoch, and the caller resumes."""
        options |= {"batch_size": 5, "shuffle": True, "seed": 0}
        loader = make_loader(source, load, num_workers=1, **options)
        got = [loader.get_batch() for _ in range(len(expected) // 10)]
        resumed = make_loader(source, load, num_workers=0, **options)
        resumed.set_status(status := json.loads(json.dumps(loader.get_status())))
        rest = np.concatenate(list(resumed))
        assert sorted([*np.concatenate(got), *rest]) == sorted(expected)
        assert loader.get_batch().tolist() == rest[:5].tolist()
        assert not [each for each in caplog.records if each.name == "tfmpload"]
        return status

    return check


def jsonl(start, stop):
    return "".join(json.dumps({"id": n, "text": f"línea {n}"}) + "\n" for n in range(start, stop))


def id_of(record):
    return record["id"]


@pytest.mark.slow
def test_gzipped_jsonl(check, tmp_path):
    def read(path):
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            yield from map(json.loads, lines)

    for start, stop in [(0, 70), (70, 70), (70, 100)]:
        (tmp_path / f"{start}-{stop}.gz").write_bytes(gzip.compress(jsonl(start, stop).encode()))
    check(Stream(sorted(tmp_path.iterdir()), read, window=16), id_of, range(100))


@pytest.mark.slow
def test_parquet_by_row_group(check, tmp_path):
    def read(part):
        return parquet.ParquetFile(part[0]).read_row_group(part[1]).to_pylist()

    parquet.write_table(pa.table({"id": range(100)}), path := tmp_path / "a.parquet", 12)
    groups = [(path, group) for group in range(parquet.ParquetFile(path).num_row_groups)]
    check(Stream(groups, read, window=16), id_of, range(100))


@pytest.mark.slow
def test_webdataset_tars(check, tmp_path, monkeypatch):
    def load(sample):
        return Image.open(io.BytesIO(sample["png"])).getpixel((0, 0))

    urls = [str(tmp_path / f"{shard}.tar") for shard in range(3)]
    for shard, url in enumerate(urls):
        with webdataset.TarWriter(url) as tar:
            for n in range(20 * shard, 20 * shard + 20):
                tar.write({"__key__": f"{n}", "png": Image.new("L", (4, 4), n)})
    check(webdataset.WebDataset(urls, shardshuffle=False), load, range(60))
    monkeypatch.setenv("RANK", "1")  # As under torchrun.
    monkeypatch.setenv("WORLD_SIZE", "2")
    recipe = Stream(
        urls, lambda url: webdataset.WebDataset(url, shardshuffle=False, nodesplitter=None)
    )
    check(recipe, load, range(60))


@pytest.fixture
def hugging_face(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    files = [tmp_path / f"{shard}.jsonl" for shard in range(8)]
    for shard, file in enumerate(files):
        file.write_text(jsonl(1200 * shard, 1200 * shard + 1200), encoding="utf-8")
    options = {"split": "train", "streaming": True, "cache_dir": tmp_path / "cache"}
    return datasets.load_dataset("json", data_files=list(map(str, files)), **options)


@pytest.mark.slow
def test_a_hugging_face_stream_is_read_by_shard_and_seeks(check, hugging_face):
    stream = hugging_face.map(lambda row: {"id": -row["id"]}).filter(lambda row: row["id"] % 9)
    status = check(stream, id_of, [-n for n in range(9600) if n % 9])
    assert status["sources"][0]["parts"] == 8 and status["states"]
    assert len(json.dumps(status)) < 4096


def test_hugging_face_steps_that_span_shards_resume_exactly(make_loader, hugging_face):
    def resumed(stream):
        loader = make_loader(stream, id_of, batch_size=10, num_workers=0, seed=0)
        got = [loader.get_batch(), loader.get_batch()]
        loader.set_status(loader.get_status())
        return np.concatenate([*got, *loader]).tolist()

    assert resumed(hugging_face.skip(1190).take(30)) == list(range(1190, 1220))
    shuffled = hugging_face.shuffle(0, buffer_size=50).take(90)
    assert resumed(shuffled) == list(map(id_of, shuffled))


@pytest.mark.slow
@needs_torch
def test_a_torch_iterable_dataset(check):
    import torch

    class Squares(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.tensor(n) ** 2 for n in range(50))

    check(Squares(), None, [n * n for n in range(50)])


@contextlib.contextmanager
def flaky_server(files):
    """Each file's first answer ends halfway."""
    dropped = set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(files[self.path])))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            data, is_first = files[self.path], self.path not in dropped
            dropped.add(self.path)
            self.wfile.write(data[: len(data) // 2] if is_first else data)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield [f"http://127.0.0.1:{server.server_port}{path}" for path in files], dropped
        finally:
            server.shutdown()


@pytest.mark.slow
def test_parts_behind_urls_outlast_a_dropped_connection(check):
    def read(url):
        with fsspec.open(url, "rt", encoding="utf-8", block_size=0) as lines:
            yield from map(json.loads, lines)

    files = {f"/{n}.jsonl": jsonl(1000 * n, 1000 * n + 1000).encode() for n in range(2)}
    with flaky_server(files) as (urls, dropped):
        check(Stream(urls, read, window=64), id_of, range(2000), retries=2)
        assert len(dropped) == 2
