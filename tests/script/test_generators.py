"""Every generator that the code holds belongs to the sample."""

import copy
import functools
import os
import random
import tempfile
import time
import types

import numpy as np
import pytest
from optional import needs_torch
from support import as_bytes

import tfmpload

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

COUNT = 48


def rows(loader):
    with loader:
        return [row.tobytes() for batch in loader for row in batch]


def assert_exact(make_load, workers=(0, 1, 3), count=COUNT, source=None):
    """Each run gets code of its own, as a new process would."""

    def make(num_workers):
        options = {"batch_size": 4, "seed": 0, "num_workers": num_workers}
        return tfmpload.Loader(source or range(count), make_load(), **options)

    first, *others = (rows(make(each)) for each in workers)
    assert len(set(first)) == count
    assert all(other == first for other in others)
    stopped, resumed = make(0), make(workers[-1] if len(workers) > 2 else 0)
    stopped.get_batch(), stopped.get_batch()
    resumed.set_status(stopped.get_status())
    assert rows(resumed) == first[8:]
    assert not set(rows(resumed)) & set(first)  # The next epoch draws afresh.


@pytest.mark.slow
def test_each_kind_of_numpy_and_python(caplog):
    def make_load():
        modern, legacy, python = np.random.default_rng(), np.random.RandomState(), random.Random()
        others = [np.random.Generator(k()) for k in (np.random.MT19937, np.random.Philox)]
        mixed, bare = np.random.RandomState(np.random.SFC64()), np.random.PCG64DXSM()

        def load(item):  # The normal draws leave the second of a pair behind.
            draws = [modern.random(dtype="f"), legacy.randn(), python.gauss(0, 1), mixed.randn()]
            return np.array([*draws, *(each.random() for each in others), bare.random_raw()])

        return load

    assert_exact(make_load)
    batch = tfmpload.Loader(range(COUNT), make_load(), batch_size=COUNT).get_batch()
    assert len(np.unique(batch)) == batch.size
    assert not caplog.text


@pytest.mark.slow
def test_wherever_a_generator_sits():
    def make_load():
        class Slotted:
            __slots__ = ("generator",)
            of_the_class = random.Random(1)

        class Holder:
            @property
            def value(self):
                return of_a_property.random()

        def by_default(generator=np.random.default_rng()):  # noqa: B008
            return generator.random()

        slotted, holder, of_a_property = Slotted(), Holder(), random.Random()
        slotted.generator = np.random.default_rng()
        nested = {"a": [(types.SimpleNamespace(generator=random.Random()),)]}
        method, partial = random.Random().random, functools.partial(random.Random().uniform, 0)

        def load(item):
            in_objects = [slotted.generator.random(), slotted.of_the_class.random(), holder.value]
            in_code = [by_default(), method(), partial(1)]
            return np.array([*in_objects, *in_code, nested["a"][0][0].generator.random()])

        return load

    assert_exact(make_load)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 5])
def test_a_generator_that_is_made_at_first_use(seed):
    def make_load():
        kept = {}

        @functools.cache
        def cached():
            return random.Random(seed)

        def load(item):
            if "numpy" not in kept:
                kept["numpy"] = np.random.default_rng(seed)
            return np.array([kept["numpy"].random(), cached().random()])

        return load

    assert_exact(make_load)


@pytest.mark.slow
def test_an_unseeded_generator_that_a_rare_sample_makes_and_keeps():
    def make_load():
        kept = []

        def load(item):
            if item % 10 != 9:
                return np.float64(tfmpload.rng().random())
            if not kept:
                kept.append(np.random.default_rng())
            return np.float64(kept[0].random())

        return load

    assert_exact(make_load)


@pytest.mark.slow
def test_generators_that_are_made_without_a_seed_for_each_sample():
    def load(item):
        first, second = np.random.default_rng().random(), np.random.default_rng().random()
        assert first != second
        return np.array([first, np.random.RandomState().rand(), random.Random().random()])

    assert_exact(lambda: load)
    assert np.random.default_rng().random() != np.random.default_rng().random()


def test_a_generator_from_setup_or_in_collate():
    def run(num_workers):
        kept, mixer = {}, np.random.default_rng()
        loader = tfmpload.Loader(
            range(COUNT),
            lambda item: kept["generator"].random(),
            setup=lambda: kept.update(generator=np.random.default_rng(1)),
            collate=lambda samples: np.array(samples) * mixer.beta(1, 1),
            batch_size=4,
            seed=0,
            num_workers=num_workers,
        )
        return rows(loader)

    assert len(set(alone := run(0))) == COUNT
    assert run(3) == alone


@pytest.mark.parametrize("num_workers", [0, 2])
def test_code_that_seeds_its_own_generator_draws_what_it_always_did(make_loader, num_workers):
    legacy, python = np.random.RandomState(), random.Random()

    def load(item):
        legacy.seed(item), python.seed(item)
        return np.array([legacy.rand(), python.random(), np.random.default_rng(item).random()])

    batch = make_loader(range(8), load, batch_size=8, num_workers=num_workers).get_batch()
    assert batch.tolist() == [load(item).tolist() for item in range(8)]


def test_generators_of_one_seed_stay_in_step_as_for_an_image_and_its_mask(make_loader):
    image, mask, other = (np.random.default_rng(seed) for seed in (1, 1, 2))
    load = lambda item: np.array([image.random(), mask.random(), other.random()])  # noqa: E731
    first, second, third = make_loader(range(8), load, batch_size=8).get_batch().T
    assert first.tolist() == second.tolist()
    assert len({*first, *third}) == 16


def test_held_generators_leave_the_other_draws_as_they_are(make_loader):
    held = np.random.default_rng()

    def plain(item):
        return np.array([np.random.rand(), random.random(), tfmpload.rng().random()])

    def holding(item):
        held.random(), np.random.default_rng().random()
        return plain(item)

    first, second = (make_loader(range(8), f, batch_size=4, seed=0) for f in (plain, holding))
    assert as_bytes(first) == as_bytes(second)


def test_the_callers_own_generators_are_left_as_they_were():
    held = [np.random.default_rng(1), np.random.RandomState(1), random.Random(1)]
    held[1].randn(), held[2].gauss(0, 1)
    twins = copy.deepcopy(held)

    def draw(generators):
        return [generators[0].normal(), generators[1].randn(), generators[2].gauss(0, 1)]

    for _ in tfmpload.Loader(range(8), lambda item: draw(held), batch_size=2, num_workers=0):
        assert draw(held) == draw(twins)


def test_what_must_stay_random_does(make_loader):
    system = random.SystemRandom()

    def load(item):
        with tempfile.NamedTemporaryFile() as file:
            return file.name, system.random()

    first, second = (make_loader(range(4), load, batch_size=4, seed=0).get_batch() for _ in "ab")
    assert len({*first[0], *second[0]}) == len({*first[1], *second[1]}) == 8


def test_a_generator_in_the_users_module_is_one_object_under_all_its_names(run_script, tmp_path):
    text = "import numpy\nRNG = numpy.random.default_rng()\ndef jitter(): return RNG.random()"
    (tmp_path / "noise.py").write_text(text)
    (tmp_path / "late.py").write_text("import random\nRNG = random.Random(3)")
    result = run_script("""
        import numpy as np, tfmpload
        from noise import RNG, jitter

        def load(item):
            import late
            return np.array([RNG.random(), jitter(), late.RNG.random()])

        for workers in (3, 1, 0):
            loader = tfmpload.Loader(range(40), load, batch_size=4, seed=0, num_workers=workers)
            draws = np.concatenate(list(loader))
            print(len(np.unique(draws)), hash(tuple(draws.flat)))
    """)
    assert len(lines := result.stdout.splitlines()) == 3
    assert len(set(lines)) == 1 and lines[0].startswith("120 ")
    assert result.stderr == ""


@pytest.mark.slow
def test_albumentations(caplog):
    import albumentations

    image = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype="uint8")

    def make_load():
        either = albumentations.OneOf([albumentations.GaussNoise(), albumentations.Blur()])
        augment = albumentations.Compose([albumentations.Affine(rotate=(-30, 30), p=1), either])
        return lambda item: augment(image=image)["image"]

    assert_exact(make_load, workers=(0, 2), count=16)
    assert not [record for record in caplog.records if record.name == "tfmpload"]


def test_opencvs_own_generator():
    import cv2

    assert_exact(lambda: lambda item: cv2.randn(np.zeros(4), 0, 1), workers=(0, 2))


@pytest.mark.slow
@needs_torch
def test_a_torch_generator():
    import torch

    def make_load():
        generator = torch.Generator()
        return lambda item: torch.rand(2, generator=generator).numpy()

    assert_exact(make_load, workers=(0, 2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The workers import TensorFlow")
def test_the_seeds_of_tensorflow_and_keras():
    import keras
    import tensorflow as tf

    def make_load():
        layer, own = keras.layers.GaussianNoise(1.0), tf.random.Generator.from_seed(1)

        def load(item):
            ops = [tf.random.uniform([1]), tf.random.uniform([1], seed=3), own.normal([1])]
            noise = layer(np.zeros(1, "f"), training=True)
            return np.concatenate([*ops, keras.random.normal([1]), noise])

        return load

    assert_exact(make_load, workers=(0, 1), count=16)
    batch = tfmpload.Loader(range(8), make_load(), batch_size=8, num_workers=0).get_batch()
    assert len(np.unique(batch)) == batch.size


@pytest.mark.slow
def test_code_that_seeds_tensorflow_draws_what_it_always_did_and_a_traced_op_is_warned_of(
    run_script,
):
    result = run_script("""
        import tensorflow as tf, tfmpload

        def load(item):
            tf.random.set_seed(item)
            return tf.random.uniform([]).numpy()

        from tensorflow.python.eager import context
        from tensorflow.python.framework import random_seed
        before = context.set_global_seed, random_seed.get_seed
        batch = tfmpload.Loader(range(4), load, batch_size=4, num_workers=0).get_batch()
        assert (context.set_global_seed, random_seed.get_seed) == before
        assert batch.tolist() == [load(item) for item in range(4)]
        traced = tf.function(lambda: tf.random.uniform([]))
        list(tfmpload.Loader(range(4), lambda item: traced(), batch_size=2, num_workers=0))
    """)
    assert result.stderr.count("random op inside a tf.function") == 1


def test_a_pool_and_preload_seed_held_generators_too():
    def results(num_workers):
        held = np.random.default_rng()
        np.random.seed(0)
        with tfmpload.Pool(lambda item: held.random(), num_workers=num_workers) as pool:
            mapped = list(pool.map(range(20)))
        kept = tfmpload.preload(range(20), lambda item: held.random(1), num_workers=num_workers)
        return mapped + [float(each[0]) for each in kept]

    assert len(set(alone := results(0))) == 40
    assert results(2) == alone


@pytest.mark.slow
@pytest.mark.parametrize("count", [300, 3000])
@pytest.mark.parametrize("place", ["list", "records"])
def test_thousands_of_generators(caplog, count, place):
    def make_load():
        held = [np.random.default_rng(seed) for seed in range(count)]
        if place == "list":
            return lambda item: held[-1 - item].random()
        records = {f"n{n}": {"generator": each} for n, each in enumerate(held)}
        return lambda item: records[f"n{count - 1 - item}"]["generator"].random()

    assert_exact(make_load, workers=(0, 2), count=16)
    assert "makes loading slow" in caplog.text


@pytest.mark.parametrize("num_workers", [0, 1])
def test_many_items_may_share_a_few_generators(make_loader, caplog, num_workers):
    shared = [np.random.default_rng(seed) for seed in range(20)]
    items = [(number, shared[number % 20]) for number in range(101_000)]
    load = lambda item: item[1].random()  # noqa: E731
    loader = make_loader(items, load, batch_size=40, num_workers=num_workers)
    assert len({*loader.get_batch()}) == 40
    assert not caplog.text


@pytest.mark.slow
def test_too_many_generators_are_refused(make_loader):
    held = [np.random.PCG64(seed) for seed in range(51_000)]
    with pytest.raises(tfmpload.WorkerError, match="more random generators than can be seeded"):
        make_loader([0], lambda i: held[i].random_raw(), batch_size=1, num_workers=0).get_batch()


@pytest.mark.slow
def test_numbas_generators():
    import numba

    jitter = numba.njit(lambda: (np.random.randn(), random.random()))
    assert_exact(lambda: lambda item: np.array(jitter()), workers=(0, 2), count=16)
    seed = numba.njit(lambda: (np.random.seed(1), random.seed(1)))
    seed()
    expected = jitter()
    seed()
    list(tfmpload.Loader(range(4), lambda item: jitter(), batch_size=4, num_workers=0))
    assert jitter() == expected


@pytest.mark.slow
def test_a_reseed_without_a_value_draws_from_the_sample():
    reseed = random.seed

    def load(item):
        reseed(), np.random.seed()
        return np.array([random.random(), np.random.rand()])

    assert_exact(lambda: load)


def test_the_trainers_libraries_are_wrapped_only_while_load_runs_there(run_script):
    run_script("""
        import random, numpy.random.bit_generator as bits, tfmpload
        functions = lambda: (random.Random.__base__.seed, bits.randbits)
        before = functions()
        loader = tfmpload.Loader([0], lambda i: functions() != before, batch_size=1, num_workers=0)
        assert loader.get_batch()[0] and functions() == before
    """)


@pytest.mark.parametrize("part", ["load", "collate"])
def test_values_from_outside_are_told_of_once(make_loader, caplog, part):
    code = {"load": lambda _: time.time_ns(), "collate": lambda _: np.full(1, time.time())}
    loader = make_loader(range(4000), batch_size=8, **{part: code[part]})
    list(loader), list(loader)
    assert caplog.text.count("state that tfmpload doesn't control") == 1
    assert "rng()" in caplog.text


def test_the_check_loads_nothing_that_a_restore_has_skipped(make_loader, log):
    def load(item):
        if tfmpload.sample_info().epoch == 0:
            log.add(item)
        return item

    loader = make_loader(range(4000), load, batch_size=8, capacity=2)
    loader.get_batch()
    status = status_after(250)
    loader.close()
    before = len(log.numbers())
    loader.set_status(status)
    list(loader)
    assert min(log.numbers()[before:]) == 2000


def status_after(batches):
    loader = tfmpload.Loader(range(4000), batch_size=8, num_workers=0)
    for _ in range(batches):
        loader.get_batch()
    return loader.get_status()


@pytest.mark.parametrize("kind", ["numpy", "python", "held", "rng"])
def test_draws_that_threads_share_are_warned_of(make_loader, caplog, kind):
    held = np.random.default_rng()
    draws = {
        "numpy": lambda: np.random.rand(),
        "python": lambda: random.random(),
        "held": lambda: held.random(),
        "rng": lambda: tfmpload.rng().random() + (random.random is None) + (held is None),
    }
    draw = draws[kind]

    def load(item):
        time.sleep(0.001)
        return draw()

    list(make_loader(range(400), load, batch_size=8, threads_per_worker=4))
    assert caplog.text.count("threads_per_worker above 1") == (kind != "rng")


@pytest.mark.parametrize(
    ("prefetches", "trainer_draws"), [(True, True), (True, False), (False, True)]
)
@pytest.mark.parametrize("slower", ["load", "trainer"])
def test_loading_in_the_caller_beside_a_trainer_that_draws_is_warned_of(
    make_dataset, caplog, prefetches, trainer_draws, slower
):
    def load(item):
        time.sleep(0.01 if slower == "load" else 0)
        return np.random.rand()

    dataset = make_dataset(range(30), load, batch_size=1, num_workers=0)
    for _ in dataset.prefetch(2) if prefetches else dataset:
        time.sleep(0.01 if slower == "trainer" else 0.001)
        if trainer_draws:
            np.random.rand()
    assert caplog.text.count("behind a prefetch") == (prefetches and trainer_draws)
