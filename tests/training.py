"""A training script with switches, for tests that kill it. It runs in a process of its own."""

import gc
import json
import os
import resource
import signal
import warnings

import keras
import numpy as np
import tensorflow as tf
from models import Stateless
from support import Log

import tfmpload


def stream_of(length, endless):
    """Of `length` items in the first epoch, and more in each later one."""

    def read(part):
        epoch = tfmpload.sample_info().epoch
        return range(100 * part, 100 * part + [3, 0, length - 3][part] + 2 * epoch)

    return tfmpload.Stream(range(3), read, interleave=2, window=6, endless=endless)


def noisy_dataset(length, seed, workers, features=(), **options):
    def load(item):
        if item == 5 and "on_error" in options:
            raise ValueError("A bad sample.")
        features = np.cos(np.arange(6) * item) + tfmpload.rng().normal(size=6) + np.random.rand()
        return features.astype("float32"), item % 3

    source = stream_of(length, "endless" in features) if "stream" in features else range(length)
    return tfmpload.make_dataset(
        source, load, batch_size=4, shuffle=True, seed=seed, num_workers=workers, **options
    )


def compiled_model(features=(), width=8):
    layers = [
        keras.layers.Dense(width),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(3, activation="softmax"),
    ]
    model = keras.Sequential(layers if "unbuilt" in features else [keras.Input((6,)), *layers])
    optimizer = keras.optimizers.Adam(0.02, use_ema="ema" in features, ema_momentum=0.7)
    if "loss_scale" in features:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=3)
    model.compile(
        optimizer,
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
        steps_per_execution=4 if "steps_per_execution" in features else 1,
    )
    return model


def values(model):
    return [each.numpy().tobytes().hex() for each in model.variables + model.optimizer.variables]


class Saboteur(Stateless):
    """Logs each trained step, and signals its process group at (event, epoch, batch)."""

    def __init__(self, log, at, number):
        super().__init__()
        self.log, self.at, self.number = log, at, number

    def reach(self, event, batch=0):
        if (event, self.epoch, batch) != self.at:
            return
        if event == "save":
            self.die_in_next_save()
        else:
            os.killpg(0, self.number)

    def die_in_next_save(self):
        """The kernel kills a process whose file outgrows this limit."""
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        self.batch = batch
        self.reach("before", batch)

    def on_train_batch_end(self, batch, logs=None):
        self.log.add(f"{self.epoch}.{self.batch}")
        self.reach("after", self.batch)
        self.reach("save", self.batch)

    def on_test_batch_begin(self, batch, logs=None):
        self.reach("validation", batch)

    def on_epoch_end(self, epoch, logs=None):
        self.reach("end")


def fit_options(features, folder, dataset, workers):
    options = {"x": dataset, "callbacks": []}
    add = options["callbacks"].append
    if "validation" in features:
        options["validation_data"] = noisy_dataset(10, 1, workers, {"stream"} & {*features})
    if "class_weight" in features:
        options["class_weight"] = {0: 1.0, 1: 0.3, 2: 2.5}
    if "repeat" in features:
        options.update(x=dataset.repeat().prefetch(3), steps_per_epoch=6)
    if "short_epochs" in features or "endless" in features:
        options["steps_per_epoch"] = 3
    if "scheduler" in features:
        add(keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9))
    # No epoch improves by `min_delta`, so these two act on what they have counted.
    if "plateau" in features:
        add(keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=9))
    if "early_stopping" in features:
        add(keras.callbacks.EarlyStopping("loss", 9, patience=3, restore_best_weights=True))
    if "best_model" in features:  # The rate only falls, so the first epoch stays the best.
        path = folder / "best-{epoch}.weights.h5"
        add(keras.callbacks.ModelCheckpoint(path, "learning_rate", 0, True, True, mode="max"))
    if "ema" in features:
        add(keras.callbacks.SwapEMAWeights(swap_on_epoch=True))
    return options


def train(folder, features, epochs, workers=0, at=None, number=signal.SIGKILL, **checkpointing):
    """Writes `result.json` if it lives. Without `checkpointing` it has no CheckpointCallback."""
    os.setpgid(0, 0)
    gc.freeze()  # Or each collection copies the pages that were shared by the fork.
    has_ended = "stream" in features  # Which is no reason for the warning.
    warnings.filterwarnings("error" if has_ended else "ignore", "Your input ran out of data")
    strategy = tf.distribute.get_strategy()
    if "mirrored" in features:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    # A script that resumes takes nothing from its own seeds.
    keras.utils.set_random_seed(1 if any(folder.glob("run/*.npz")) else 0)
    faults = {"on_error": "replace"} if "bad_sample" in features else {}
    dataset = noisy_dataset(
        38 if "steps_per_execution" in features else 14, None, workers, features, **faults
    )
    with strategy.scope():
        model = compiled_model(features)
    options = fit_options(features, folder, dataset, workers)
    callbacks = options["callbacks"]
    callbacks.append(Saboteur(Log(folder / "steps.txt"), at, number))
    if checkpointing:
        callback = tfmpload.CheckpointCallback(folder / "run", dataset, **checkpointing)
        callbacks.insert(workers % 2 * len(callbacks), callback)  # First or last.
    history = model.fit(**options, epochs=epochs, verbose=0, shuffle=False)
    validation = options.get("validation_data")
    result = {
        "values": values(model),
        "history": history.history,
        "epochs": history.epoch,
        "validations": validation is not None and validation.loader.epoch,
        "best": sorted(path.name for path in folder.glob("best-*")),
    }
    (folder / "result.json").write_text(json.dumps(result))


def train_together(folder, addresses, index, last_step):
    """One of several trainers on a stream of uneven parts. It logs each step's items."""
    cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    os.environ["TF_CONFIG"] = json.dumps(cluster)
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    stream = tfmpload.Stream([0, 70, 3, 16], lambda n: range(100 * n, 101 * n), window=20)
    count = len(addresses)
    options = {"batch_size": 8 // count, "shard": (index, count), "num_workers": 0}
    dataset = tfmpload.make_dataset(stream, shuffle=True, seed=0, **options)
    batches = strategy.distribute_datasets_from_function(lambda _: dataset)
    checkpoint = tf.train.Checkpoint(data=dataset.trackable)
    if list(folder.glob(f"{count // 2}-0.*")):
        checkpoint.read(str(folder / f"{count // 2}-0"))
    total = tf.function(lambda x: strategy.reduce("SUM", strategy.run(tf.reduce_sum, (x,)), None))
    log = Log(folder / f"log-{count}-{index}.txt")
    for step, batch in enumerate(dataset.trackable.follow(batches), 1):
        (own,) = strategy.experimental_local_results(batch)
        log.add(json.dumps([own.numpy().tolist(), int(total(batch))]))
        if step == last_step:
            checkpoint.write(str(folder / f"{count}-{index}"))
            break
    total(batch)  # None leaves while another still needs it.
