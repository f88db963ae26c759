"""`show` picks a picture that suits the batch."""

import numpy as np
import pytest

import tfmpload

pytest.importorskip("matplotlib")


@pytest.fixture
def show(make_loader):
    def drawn(source, load, step=None, **options):
        loader = make_loader(source, load, **{"batch_size": 4, "num_workers": 0, **options})
        figure = loader.show(step)
        assert figure._repr_png_().startswith(b"\x89PNG") and loader.global_step == 0
        return figure, [axes for axes in figure.axes if axes.has_data() or axes.texts]

    return drawn


def photo(_=None, dtype=np.uint8):
    return tfmpload.rng().integers(256, size=(16, 24, 3)).astype(dtype)


def titles(panels):
    return [axes.get_title("left") for axes in panels]


def test_photos_have_their_names_and_labels(show):
    paths = [f"cats/$a_{number}^$.jpg" for number in range(8)]
    figure, panels = show(paths, lambda path: (photo(), np.eye(5)[2]), step=1)
    assert titles(panels)[0] == "4: cats/$a_4^$.jpg\nlabel: class 2" and len(panels) == 4
    assert "part 0: uint8 (4, 16, 24, 3) from 0 to 255" in figure.get_suptitle()
    assert panels[0].images[0].get_array().shape == (16, 24, 3)


def test_the_caption_of_a_narrow_picture_stays_inside_the_figure(show):
    paths = [f"some/long/folder/take {number}.wav" for number in range(12)]
    figure, panels = show(paths, lambda _: np.zeros((256, 64, 3), np.uint8), batch_size=12)
    figure.draw_without_rendering()
    assert max(axes._left_title.get_window_extent().x1 for axes in panels) <= figure.bbox.x1


def test_a_row_with_nan_is_shown_though_the_batch_is_large(show):
    def load(item):
        image = np.moveaxis(photo(dtype=np.float32) / 127.5 - 1, 2, 0)
        image[:, 0, 0] = np.nan if item == 50 else 0
        return image

    figure, panels = show(range(64), load, batch_size=64)
    assert titles(panels)[-1] == "sample 50" and "1 with NaN" in figure.get_suptitle()
    assert panels[-1].images[0].get_array()[0, 0].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "form", [lambda m: m, lambda m: m[..., None] * 1.0, lambda m: np.eye(3)[m]]
)
def test_a_mask_lies_over_its_image(show, form):
    mask = np.zeros((16, 24), int)
    mask[4:9, 2:7] = 2
    _, panels = show(range(4), lambda _: {"a_mask": form(mask), "image": photo()})
    assert [len(axes.images) for axes in panels] == [1, 2] * 4
    assert np.array_equal(panels[1].images[1].get_array()[..., 3] > 0, mask > 0)


def test_a_spectrogram_has_time_to_the_right_and_audio_is_a_line(show):
    _, panels = show(range(4), lambda _: tfmpload.rng().uniform(-80, 0, (90, 16)))
    assert panels[0].images[0].get_array().shape == (16, 90)
    _, panels = show(range(4), lambda n: (np.sin(np.arange(16_000) / 9), n))
    assert np.ptp(panels[0].lines[0].get_ydata()) == pytest.approx(2, abs=0.01)


def test_tokens_and_anything_else_are_a_table(show):
    def lines(*arguments, **options):
        figure, [axes] = show(*arguments, **options)
        return [figure.get_suptitle(), *(" ".join(text.get_text().split()) for text in axes.texts)]

    heading, *rows = lines(range(1, 9), lambda n: [n] * n, collate=tfmpload.Pack(5), batch_size=1)
    assert "from the samples [0, 1, 2]" in heading
    assert rows[:3] == ["row 0", "tokens 1 2 2 3 3", "segment_ids 1 2 2 3 3"]
    padded = lines(range(4), lambda n: [7] * (1 + 200 * n), collate=tfmpload.Pad())
    assert padded[2].endswith("ends in 600 times 0")
    table = lines(range(4), lambda n: {"city": f"town {n}", "price": n / 2})
    assert table[1] == "city price" and table[3] == "sample 1 'town 1' 0.5"
    assert lines(range(4), np.arange, collate=tfmpload.Ragged())[-1] == "sample 3 0 1 2"
