"""class_folders lists an image folder as Keras does, and random_flip keeps pairs together."""

import os

import keras
import numpy as np
import pytest
from PIL import Image

from tfmpload import class_folders, random_flip


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1)).save(root / name, "png")


def test_files_and_labels_are_those_of_keras_in_any_listing_order(tmp_path, monkeypatch):
    touch(tmp_path, "猫/1.png", "big dog/z.png", "big dog/a/2.png", "big dog/a b/1.png")
    touch(tmp_path, "big dog/a/b/1.png", "Zebra/10.png", "Zebra/9.PNG", "10/é.png", "9/a.png")
    (tmp_path / "linked").symlink_to(tmp_path / "9")
    expected = keras.utils.image_dataset_from_directory(tmp_path, shuffle=False, verbose=False)
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: sorted(listdir(folder), reverse=True))
    paths, labels, class_names = class_folders(tmp_path)
    assert (paths, class_names) == (expected.file_paths, expected.class_names)
    np.testing.assert_array_equal(labels, next(iter(expected))[1].numpy(), strict=True)


def test_what_operating_systems_leave_behind_is_passed_over(tmp_path):
    touch(tmp_path, "a/1.mp4", "a/._1.mp4", "a/.DS_Store", "a/Thumbs.db", "a/desktop.ini", "README")
    touch(tmp_path, "__MACOSX/a/1.mp4", "a/__MACOSX/1.mp4", ".git/x", "a/.ipynb_checkpoints/1.mp4")
    paths, labels, class_names = class_folders(tmp_path)
    assert (paths, labels.tolist(), class_names) == ([f"{tmp_path}/a/1.mp4"], [0], ["a"])


@pytest.mark.parametrize("extensions", [".jpg", [".JPG", ".png"]])
def test_extensions_choose_the_files(tmp_path, extensions):
    touch(tmp_path, "a/1.jpg", "a/2.Jpg", "a/notes.txt")
    paths, _, _ = class_folders(tmp_path, extensions=extensions)
    assert paths == [f"{tmp_path}/a/1.jpg", f"{tmp_path}/a/2.Jpg"]


@pytest.mark.parametrize(
    ("root", "message"),
    [
        ("missing", "missing doesn't exist"),
        ("cat/1.png", "1.png is not a folder"),
        ("cat", "cat has no subfolders"),
        ("", "no files for the class 'dog'"),
    ],
)
def test_a_missing_folder_or_an_empty_class_is_named(tmp_path, root, message):
    touch(tmp_path, "cat/1.png", "dog/.DS_Store")
    with pytest.raises(ValueError, match=message):
        class_folders(tmp_path / root)


def test_an_image_and_its_mask_flip_together_by_the_seed(make_loader):
    mask = np.arange(6).reshape(2, 3)

    def load(_):
        return random_flip(np.dstack([mask] * 3), mask)

    (images, masks), (_, again) = (
        make_loader(range(200), load, batch_size=200, seed=0, num_workers=count).get_batch()
        for count in (2, 0)
    )
    assert np.array_equal(images[..., 0], masks)
    assert np.array_equal(masks, again)
    flipped, kept = ((masks == each).all(axis=(1, 2)).sum() for each in (mask[:, ::-1], mask))
    assert flipped + kept == 200
    assert 70 < flipped < 130


def test_one_array_comes_back_alone_and_contiguous():
    results = [random_flip(np.array([[1], [2]]), axis=0) for _ in range(64)]
    assert {tuple(result.ravel()) for result in results} == {(1, 2), (2, 1)}
    assert all(result.flags.c_contiguous for result in results)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((), "at least one"),
        ((np.ones((2, 2)), 7), r"argument 1 has the shape \(\)"),
        ((np.ones((3, 4, 5)), np.ones((4, 5))), "axis=-1 if they come first"),
    ],
)
def test_a_wrong_flip_is_refused(arrays, message):
    with pytest.raises((TypeError, ValueError), match=message):
        random_flip(*arrays)
