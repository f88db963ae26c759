"""Train on class-balanced clips from mp4 files, which PyAV decodes in worker processes.

The videos lie in folders below DIR, and DIR/labels.json gives each one's class:
{"monday/0.mp4": "falling", "tuesday/0.mp4": "rolling"}
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

import av
import numpy as np

import tfmpload

FRAMES, SIZE = 4, 16


def make_videos(folder):
    """Film a square that mostly rolls, and in one video of seven falls."""
    random, labels = np.random.default_rng(0), {}
    for number in range(70):
        name = f"{('monday', 'tuesday')[number % 2]}/{number}.mp4"
        labels[name] = "falling" if number % 7 == 0 else "rolling"
        (folder / name).parent.mkdir(exist_ok=True)
        with av.open(str(folder / name), "w") as video:
            stream = video.add_stream("mpeg4", rate=10)
            stream.width = stream.height = 32
            across = random.integers(4, 20)
            for along in range(4, 20, 2):
                top, left = (along, across) if labels[name] == "falling" else (across, along)
                picture = np.zeros((32, 32, 3), np.uint8)
                picture[top : top + 8, left : left + 8] = 255
                video.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
            video.mux(stream.encode())
    (folder / "labels.json").write_text(json.dumps(labels, indent=1))
    return folder


def read_labels(file):
    """Return the sorted paths of the videos that the file names, and their classes."""
    try:
        # From bytes, json finds the encoding. As pairs, a name that comes twice is not lost.
        pairs = json.loads(file.read_bytes(), object_pairs_hook=tuple)
    except ValueError as error:
        raise ValueError(f"{file} is not JSON in UTF-8 or UTF-16: {error}") from None
    if not isinstance(pairs, tuple) or not pairs:
        raise ValueError(f'{file} must look like {{"folder/video.mp4": "class", ...}}.')
    labels = {}
    for name, label in pairs:
        path = file.parent / name.replace("\\", "/")
        if not isinstance(label, (str, int)) or not (label := str(label).strip()):
            raise ValueError(f"{file}: the class of {name!r} must be a name or a whole number.")
        if not path.is_file():
            raise ValueError(f"{file} names {name!r}, but there is no file {path}.")
        if labels.setdefault(path, label) != label:
            raise ValueError(f"{file} gives {name!r} two classes: {labels[path]} and {label}.")
    paths = sorted(labels)
    return paths, [labels[path] for path in paths]


def load(item):
    """Decode FRAMES frames in a row from a random start. A shorter video repeats its last one."""
    path, label = item
    with av.open(str(path)) as video:
        stream = video.streams.video[0]
        start = (stream.start_time or 0) * stream.time_base
        if stream.frames > FRAMES:
            start += int(tfmpload.rng().integers(stream.frames - FRAMES + 1)) / stream.average_rate
        first = round(start / stream.time_base)
        video.seek(first, stream=stream)  # This goes to the key frame before it.
        frames = []
        for frame in video.decode(stream):
            if frame.pts >= first:
                frames.append(frame.to_ndarray(width=SIZE, height=SIZE, format="rgb24"))
            if len(frames) == FRAMES:
                break
    return np.stack(frames + frames[-1:] * (FRAMES - len(frames))), label


def train(paths, names):
    import keras  # Only now: a mistake in labels.json should not wait for TensorFlow to load.

    keras.utils.set_random_seed(0)
    class_names, labels = np.unique(names, return_inverse=True)
    paths, is_test = np.array(paths), np.arange(len(paths)) % 4 == 0
    balanced = tfmpload.Balanced(labels[~is_test])
    training = tfmpload.make_dataset(
        (paths[~is_test], labels[~is_test]), load, batch_size=8, sampler=balanced
    )
    test = tfmpload.make_dataset((paths[is_test], labels[is_test]), load, batch_size=32)
    _, first_labels = next(iter(training))
    print("First batch:", dict(sorted(Counter(class_names[first_labels.numpy()].tolist()).items())))

    model = keras.Sequential(
        [
            keras.Input((FRAMES, SIZE, SIZE, 3)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv3D(8, 3, activation="relu"),
            keras.layers.GlobalMaxPooling3D(),
            keras.layers.Dense(len(class_names), activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(training, epochs=4, shuffle=False, verbose=2)  # The sampler decides the order.
    print(f"Test accuracy: {model.evaluate(test, verbose=0)[1]:.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="default: videos made on the spot")
    with tempfile.TemporaryDirectory() as scratch:
        folder = parser.parse_args().data or make_videos(Path(scratch))
        try:
            paths, names = read_labels(folder / "labels.json")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        print("Videos:", dict(sorted(Counter(names).items())))
        if unlabelled := set(folder.glob("*/[!.]*.[mM][pP]4")).difference(paths):
            print(f"Left out: {len(unlabelled)} without a label, such as {min(unlabelled)}")
        train(paths, names)


if __name__ == "__main__":
    main()
