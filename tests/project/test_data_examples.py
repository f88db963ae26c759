"""The examples for each kind of data learn, and read files as people save them."""

import json
import re
import runpy

import numpy as np
import pytest
from pages import EXAMPLES, printed_accuracy


@pytest.fixture(scope="module")
def clips():
    return runpy.run_path(EXAMPLES / "video_clips.py")


@pytest.fixture(scope="module")
def texts():
    return runpy.run_path(EXAMPLES / "text_shards.py")


@pytest.mark.parametrize(
    ("script", "line"),
    [
        ("image_folder.py", "200 images of circle, cross"),
        ("video_clips.py", "First batch: {'falling': 4, 'rolling': 4}"),
        ("text_shards.py", "Tokens: (None, None)"),
        ("detection.py", "Boxes: RaggedTensorSpec (None, None, 4)"),
        ("albumentations_mixup.py", "The same weights: True"),
    ],
)
def test_example_learns(run_forked, script, line):
    result = run_forked(EXAMPLES / script)
    assert line in result.stdout.splitlines()
    assert printed_accuracy(result) >= 0.9


def test_mining_learns_from_ever_fewer_examples(run_forked):
    result = run_forked(EXAMPLES / "hard_examples.py")
    counts = list(map(int, re.findall(r"has (\d+) samples", result.stdout)))
    assert len(counts) == 8 and counts[0] == 1437 > 2 * counts[-1]
    assert printed_accuracy(result) >= 0.9


def test_clips_start_anywhere_and_hold_frames_in_a_row(clips, make_loader, tmp_path):
    falling = clips["make_videos"](tmp_path) / "monday/0.mp4"
    loader = make_loader([(falling, 0)] * 40, clips["load"], batch_size=40, seed=0, num_workers=0)
    tops = (loader.get_batch()[0].max(axis=(3, 4)) > 128).argmax(axis=2)
    assert set(tops[:, 0]) == {2, 3, 4, 5, 6}
    assert (np.diff(tops) == 1).all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_labels_may_come_from_windows(clips, tmp_path, encoding):
    (tmp_path / "día").mkdir()
    (tmp_path / "día/1.mp4").touch()
    (tmp_path / "labels.json").write_text('{"día\\\\1.mp4": "caída "}\r\n', encoding)
    assert clips["read_labels"](tmp_path / "labels.json") == ([tmp_path / "día/1.mp4"], ["caída"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"1.mp4": "a",}', "not JSON.* line 1"),
        ('[{"1.mp4": "a"}]', "must look like"),
        ('{"1.mp4": null}', "the class of '1.mp4'"),
        ('{"2.mp4": "a"}', "there is no file"),
        ('{"1.mp4": "a", "1.mp4": "b"}', "two classes: a and b"),
    ],
)
def test_a_mistake_in_the_labels_is_named(clips, tmp_path, text, message):
    (tmp_path / "1.mp4").touch()
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        clips["read_labels"](tmp_path / "labels.json")


def test_shards_may_have_a_bom_blank_lines_and_any_script(texts, tmp_path):
    records = [{"text": "très\u2028bien 猫", "label": 1}, {"text": "", "label": "1"}]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    (tmp_path / "a.JSONL").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    (tmp_path / "._a.jsonl").write_bytes(b"\0\5")
    index = texts["read_index"](tmp_path)
    assert [entry[2:] for entry in index] == [(3, "1"), (1, "1")]
    assert [len(texts["load"](entry[:3])[0]) for entry in index] == [3, 1]


@pytest.mark.parametrize("line", [b'{"text": "cut', b'{"text": "a"}', b"[]", b'"caf\xe9"'])
def test_a_mistake_in_a_shard_is_named_with_its_line(texts, tmp_path, line):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a", "label": 0}\n' + line)
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2: "):
        texts["read_index"](tmp_path)
