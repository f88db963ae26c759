"""Train on handwritten digits in two processes, each loading its own shard.

    python examples/two_trainers.py run --kill-at 33   # Both trainers die in the second epoch.
    python examples/two_trainers.py run                # They go on from the last checkpoint.

On real hosts, set TF_CONFIG on each and run the same command; the folder must be shared.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import tfmpload

GLOBAL_BATCH_SIZE = 48
# Two primes. The last global batch has one sample, so one trainer's part of it has none.
TRAIN_SAMPLES, TEST_SAMPLES = 1153, 577
EPOCHS = 3
CHECKPOINT_STEPS = 10


def load(item):
    image, label, number = item
    return (image / 16).astype(np.float32), label, number


def load_noisy(item):
    image, label, number = item
    return load((image + tfmpload.rng().normal(size=image.shape), label, number))


def train(folder, kill_at):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()  # It must come before any other op.

    import keras
    from sklearn.datasets import load_digits

    index = strategy.cluster_resolver.task_id
    images, labels = load_digits(return_X_y=True)

    def distributed(rows, load, **options):
        datasets = []

        def shard_for(context):
            dataset = tfmpload.make_dataset(
                (images[rows], labels[rows], np.arange(len(labels[rows]))),
                load,
                batch_size=context.get_per_replica_batch_size(GLOBAL_BATCH_SIZE),
                shard=(context.input_pipeline_id, context.num_input_pipelines),
                num_workers=1,
                **options,
            )
            datasets.append(dataset)
            return dataset

        return strategy.distribute_datasets_from_function(shard_for), datasets[0]

    train_batches, dataset = distributed(slice(TRAIN_SAMPLES), load_noisy, shuffle=True, seed=0)
    test_batches, _ = distributed(slice(-TEST_SAMPLES, None), load)

    keras.utils.set_random_seed(0)
    with strategy.scope():
        layers = [keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
        model = keras.Sequential(layers)
        optimizer = keras.optimizers.Adam(0.01)
        optimizer.build(model.trainable_variables)

    def learn(images, labels, _):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images))
            loss = tf.reduce_sum(losses) / GLOBAL_BATCH_SIZE  # The mean of no rows would be NaN.
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    def score(images, labels, numbers):
        """For each test sample: how often this batch has it right, and has it at all."""
        seen = tf.one_hot(numbers, TEST_SAMPLES)
        right = seen[tf.argmax(model(images), axis=1) == labels]
        return tf.stack([tf.reduce_sum(right, axis=0), tf.reduce_sum(seen, axis=0)])

    train_step = tf.function(lambda batch: strategy.run(learn, batch))
    test_step = tf.function(lambda batch: strategy.reduce("SUM", strategy.run(score, batch), None))

    # A status counts the samples of all shards, so the first trainer's serves every one.
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, data=dataset.trackable)
    manager = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=2)
    checkpoint.restore(manager.latest_checkpoint)

    steps = 0
    for _ in range(dataset.loader.epoch, EPOCHS):
        # The strategy reads ahead. With `follow`, a checkpoint counts only the batches trained on.
        for batch in dataset.trackable.follow(train_batches):
            train_step(batch)
            steps += 1
            step = optimizer.iterations.numpy()
            if index == 0 and step % CHECKPOINT_STEPS == 0:
                manager.save()
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    right, seen = sum(test_step(batch).numpy() for batch in test_batches)
    model.save(folder / f"trainer{index}.keras")
    print(
        f"Trainer {index}: {steps} steps, {right.sum():.0f} of {seen.sum():.0f} samples right, "
        f"{np.sum(seen == 1)} of them counted exactly once\n",
        end="",
    )


def launch(count):
    """Run this script once for each trainer. If one fails, the others would wait for ever."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in listeners]}
    for listener in listeners:
        listener.close()
    trainers = []
    try:
        for index in range(count):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = {**os.environ, "TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": ""}
            trainers.append(subprocess.Popen([sys.executable, *sys.argv], env=environment))
        for _ in trainers:
            if os.wait()[1]:
                sys.exit("A trainer died. Run this again to go on from the last checkpoint.")
    finally:
        for trainer in trainers:
            trainer.kill()
            trainer.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoints and the trained models")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="die there, to try a restore")
    arguments = parser.parse_args()
    if "TF_CONFIG" in os.environ:
        train(arguments.folder, arguments.kill_at)
    else:
        launch(2)


if __name__ == "__main__":
    main()
