"""Checkpoint files are whole or passed over, and hold no pickle."""

import json
import zipfile

import numpy as np
import pytest

from tfmpload import StatusError
from tfmpload.adapters.keras.checkpoint import archive
from tfmpload.adapters.keras.checkpoint.folders import folder_at
from tfmpload.adapters.keras.checkpoint.store import Store as RealStore


class Store:
    """The store, for states and paths."""

    def __init__(self, folder, keep):
        self.folder, self.store = folder, RealStore(folder_at(folder), keep)

    def save(self, state):
        return self.folder / self.store.save(archive.encode(state))

    def newest(self):
        name, state = self.store.newest()
        return self.folder / name, state


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def filled(folder, count=2, keep=2):
    store = Store(folder, keep)
    return store, [store.save({"n": n, "array": np.full(9, n)}) for n in range(count)]


def test_values_come_back_as_they_were(tmp_path):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    arrays = [
        np.arange(6.0).reshape(2, 3).T,
        np.ones(2, bfloat16),
        np.float32(0.1),
        np.ones(0, bool),
    ]
    plain = {"a": [None, "é", 2**70, 0.1, -np.inf, True]}
    store = Store(tmp_path, 1)
    store.save({"arrays": arrays, "plain": plain})
    _, state = store.newest()
    assert state["plain"] == plain
    for saved, found in zip(arrays, state["arrays"], strict=True):
        assert (type(found), found.dtype, found.tolist()) == (
            type(saved),
            saved.dtype,
            saved.tolist(),
        )


@pytest.mark.parametrize("value", [object(), np.array([None]), {1: 2}, {3}])
def test_what_would_need_pickle_is_refused(tmp_path, value):
    store, _ = filled(tmp_path)
    with pytest.raises(TypeError, match="can't hold"):
        store.save({"value": value})
    assert names(tmp_path) == ["checkpoint-00000001.npz", "checkpoint-00000002.npz"]


def test_a_file_with_a_pickle_is_not_opened(tmp_path):
    filled(tmp_path, 1)
    with zipfile.ZipFile(tmp_path / "checkpoint-00000002.npz", "w") as file:
        file.writestr("state.json", json.dumps({"format": 1, "array": {"__array__": 0}}))
        with file.open("0.npy", "w") as member:
            np.save(member, np.array([None]), allow_pickle=True)
    with pytest.warns(UserWarning, match="allow_pickle"):
        assert Store(tmp_path, 2).newest()[1]["n"] == 0


def test_only_the_newest_are_kept_and_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes.npz").touch()
    _, paths = filled(tmp_path, 5, keep=3)
    assert names(tmp_path) == [*(path.name for path in paths[2:]), "notes.npz"]


@pytest.mark.filterwarnings("ignore:Passing over")
def test_no_damage_to_a_file_gives_wrong_values(tmp_path):
    store, (_, newest) = filled(tmp_path)
    whole = newest.read_bytes()
    for at in range(len(whole)):
        newest.write_bytes(whole[:at])
        assert store.newest()[1]["n"] == (at >= whole.index(b"tfmpload"))  # In the zip's comment.
        newest.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        path, state = store.newest()
        assert state["array"].tolist() == [state["n"]] * 9 == [int(path == newest)] * 9


def test_a_damaged_file_is_passed_over_with_a_warning_and_takes_no_whole_ones_place(tmp_path):
    store, (older, newest) = filled(tmp_path)
    newest.write_bytes(b"")
    with pytest.warns(UserWarning, match=f"damaged .*{newest.name}"):
        assert store.newest()[0] == older
    following = store.save({})
    assert names(tmp_path) == [older.name, following.name]


@pytest.mark.filterwarnings("ignore:Passing over")
def test_training_never_starts_over_because_every_file_is_damaged(tmp_path):
    store, (only,) = filled(tmp_path, 1)
    only.write_bytes(b"PK")
    with pytest.raises(StatusError, match=r"Every checkpoint in .* is damaged"):
        store.newest()
    assert names(tmp_path) == [only.name]


def test_a_newer_format_is_refused_rather_than_passed_over(tmp_path):
    store, _ = filled(tmp_path)
    store.save({"format": 4})
    with pytest.raises(StatusError, match=r"format 4, .* up to 3\. Upgrade"):
        store.newest()


@pytest.mark.parametrize("damage", ["shape", "member", "compression"])
def test_absurd_sizes_are_damage_also_under_a_memory_limit(tmp_path, run_script, damage):
    _, (older, newest) = filled(tmp_path)
    header = {
        "descr": "<f8",
        "fortran_order": False,
        "shape": (10**13 if damage == "shape" else 0,),
    }
    with zipfile.ZipFile(newest, "w", zipfile.ZIP_DEFLATED * (damage == "compression")) as file:
        file.writestr("state.json", json.dumps({"format": 1, "array": {"__array__": 0}}))
        with file.open("0.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, header)
        if damage == "member":
            file.filelist[1].file_size = file.filelist[1].compress_size = 1 << 40
    result = run_script("""
        import resource, psutil
        from tfmpload.adapters.keras.checkpoint.folders import folder_at
        from tfmpload.adapters.keras.checkpoint.store import Store

        room = psutil.Process().memory_info().vms + (256 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        print(Store(folder_at("."), 2).newest()[0])
    """)
    assert result.stdout.strip() == older.name and "damaged" in result.stderr
