"""Restricted jobs, absurd input, and the memory that all loaders share."""

import ast
import gc
import logging
import re
from pathlib import Path

import numpy as np
import pytest
from support import is_idle, shared_bytes, wait_until

import tfmpload

ADDRESS_LIMIT = "psutil.Process().memory_info().vms + (300 << 20)"
RESTRICTIONS = {
    "no stdin": "os.close(0)",
    "no standard streams": "os.closerange(0, 3)",
    "ulimit -f 100 MB": "resource.setrlimit(resource.RLIMIT_FSIZE, (100 << 20,) * 2)",
    "ulimit -f 20 kB": "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000,) * 2)",
    "ulimit -v": f"resource.setrlimit(resource.RLIMIT_AS, ({ADDRESS_LIMIT},) * 2)",
}


@pytest.mark.slow
@pytest.mark.parametrize("restriction", RESTRICTIONS)
def test_workers_work_in_a_restricted_job(run_script, restriction):
    run_script(f"""
        import contextlib, os, resource, numpy as np, psutil, tfmpload
        {RESTRICTIONS[restriction]}
        for collate in (None, np.stack):
            options = dict(batch_size=8, collate=collate, num_workers=2)
            with tfmpload.Loader(range(4000), lambda i: np.full(1000, i), **options) as loader:
                kept = list(loader)
                with contextlib.suppress(OSError):
                    os.write(1, b"x" * 9000)
            assert (np.concatenate(kept) == np.arange(4000)[:, None]).all()
        assert list(tfmpload.Pool(len, num_workers=1).map([np.ones(9000)])) == [9000]
    """)


def test_a_source_beyond_the_file_size_limit_names_that_limit(run_script):
    result = run_script("""
        import resource, numpy as np, tfmpload
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)
        try:
            tfmpload.Loader(np.ones(10**6), abs, batch_size=4, num_workers=1).get_batch()
        except tfmpload.WorkerError as error:
            print(error)
    """)
    assert re.search(r"8\.0 MB .*File too large.*ulimit", result.stdout)


@pytest.mark.parametrize("num_workers", [None, 0, 1])
@pytest.mark.parametrize("kind", ["list", "array", "column"])
def test_a_source_that_shrinks_is_an_error_whatever_on_error_says(make_loader, kind, num_workers):
    items = np.arange(40) if kind == "array" else list(range(40))
    source = (range(40), items) if kind == "column" else items
    loader = make_loader(source, batch_size=4, on_error="replace", num_workers=num_workers)
    loader.get_batch()
    items.resize(20, refcheck=False) if kind == "array" else items.__delitem__(slice(20, None))
    with pytest.raises(tfmpload.Error, match="shrunk from 40 items to 20"):
        loader.get_batch()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_folder_that_shrinks_within_an_epoch_is_an_error(make_loader, tmp_path, num_workers):
    class Folder:
        def __len__(self):
            return len(list(tmp_path.iterdir()))

        def __getitem__(self, index):
            return sorted(tmp_path.iterdir())[index].name

    for name in "abcdefgh":
        (tmp_path / name).touch()
    options = {"batch_size": 1, "capacity": 1, "on_error": "replace", "num_workers": num_workers}
    batches = iter(make_loader(Folder(), **options))
    next(batches)
    (tmp_path / "h").unlink()
    with pytest.raises(tfmpload.SampleError, match=r"sample 7 .*shrunk to 7 items"):
        list(batches)


def nested(kind, depth):
    value = 1
    for _ in range(depth):
        value = {"a": value} if kind is dict else kind([value])
    return value


def endless():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize("way", [{}, {"collate": tfmpload.Pad()}, {"batch_size": None}], ids=str)
@pytest.mark.parametrize(
    "make", [endless, *(lambda k=kind: nested(k, 5000) for kind in (list, tuple, dict))]
)
def test_a_sample_that_is_nested_too_deeply_says_so(make_loader, make, way):
    loader = make_loader([0], lambda _: make(), num_workers=0, **{"batch_size": 1, **way})
    with pytest.raises(tfmpload.SampleError, match=r"sample 0 .* nested more than 100 levels"):
        loader.get_batch()


def test_nesting_up_to_the_limit_works_and_deeper_items_are_named(make_loader):
    deepest = make_loader(range(40), lambda _: nested(dict, 100), batch_size=1, num_workers=1)
    assert list(deepest) == [nested(dict, 100)] * 40
    with pytest.raises(tfmpload.SampleError, match="nested too deeply"):
        make_loader([endless()], len, batch_size=1, num_workers=0).get_batch()
    with pytest.raises(tfmpload.SampleError, match="nested more than 100 levels"):
        tfmpload.preload([0], lambda _: endless(), num_workers=0)


def status_keys():
    return sorted(tfmpload.Loader([0], batch_size=1).get_status(ids=True))


@pytest.mark.parametrize("key", status_keys())
def test_an_absurd_value_in_a_status_is_refused_by_name(make_loader, key):
    loader = make_loader(range(10), batch_size=2, num_workers=0)
    good = loader.get_status()
    values = [10**9000, -(10**9000), [10**9000], float("inf"), nested(list, 5000)]
    for value in values + [10**30, 10**15] * (key != "seed" and key != "global_batch_size"):
        with pytest.raises(tfmpload.StatusError, match=key):
            loader.set_status({**good, key: value})
    assert loader.get_status() == good


def test_errors_lists_each_bad_sample_once_also_after_a_seek(make_loader):
    def load(item):
        return 1 / (item not in (2, 5))

    loader = make_loader(range(8), load, batch_size=4, on_error="drop", num_workers=0)
    for ids in ([2, 0, 1, 3], [5, 0, 1, 3], [2, 0, 1, 3]):
        loader.set_status({"epoch": 0, "batch_idx": 0, "data_ids": ids})
        loader.get_batch()
    assert [error.index for error in loader.errors] == [2, 5]
    assert loader.stats()["bad_samples"] == 2


@pytest.mark.slow
def test_errors_keeps_the_latest_ten_thousand_and_stats_counts_all(make_loader, caplog):
    caplog.set_level(logging.ERROR, "tfmpload")
    options = {"batch_size": 2, "on_error": "drop", "max_errors": 10**6, "num_workers": 0}
    loader = make_loader([0, None] * 10_200, **options)
    for _ in range(10_100):
        loader.get_batch()
    assert [error.index for error in loader.errors] == list(range(201, 20_200, 2))
    assert loader.stats()["bad_samples"] == loader.get_status()["bad_samples"] == 10_100


@pytest.mark.slow
def test_many_loaders_share_one_budget_and_all_go_on(make_loader):
    def load(item):
        return np.full(1 << 20, item % 256, np.uint8)

    gc.collect()
    before, loaders = shared_bytes(), []
    for _ in range(10):
        loaders.append(loader := make_loader(range(10**5), load, batch_size=1, num_workers=1))
        for _ in range(100):
            loader.get_batch()
    wait_until(lambda: is_idle(loader))
    # The manual's figures: 512 MiB ahead, as much again of free slots, and a few batches each.
    assert shared_bytes() - before < (2 * 512 + 10 * 8) << 20
    for loader in loaders:
        assert [loader.get_batch()[0, -1] for _ in range(150)] == list(range(100, 250))


def test_only_one_file_changes_the_users_process():
    package = Path(tfmpload.__file__).parent
    in_workers_only = {
        "executor/processes/hidden.py",
        "executor/processes/worker.py",
        "executor/ray/actors.py",
    }
    worker_functions = {"take_over_from_parent", "outlast_sigterm", "serve"}  # Of system/.
    effect = re.compile(
        r"^(atexit\.|gc\.callbacks|mock\.|os\.(register_at_fork|putenv|environ\.update)"
        r"|signal\.(signal|set_wakeup_fd)$|os\.environ\[)"
    )
    found = set()
    for path in package.rglob("*.py"):
        tree = ast.parse(path.read_text("utf-8"))
        if path.name in ("posix.py", "forking.py"):
            tree.body = [n for n in tree.body if getattr(n, "name", "") not in worker_functions]
        for node in ast.walk(tree):
            is_write = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)
            if (is_write or isinstance(node, ast.Attribute)) and effect.match(ast.unparse(node)):
                found.add(path.relative_to(package).as_posix())
    assert found - in_workers_only == {"system/effects.py"}
