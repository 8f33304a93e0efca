"""TensorFlow's eager mode: in this process or, given its address, on a remote worker."""

import contextlib
import functools
import sys

import tensorflow as tf

from benchmarks import inputs


@functools.cache
def _placement(worker):
    if worker is None:
        return contextlib.nullcontext
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": [worker]}))
    return functools.partial(tf.device, "/job:worker/replica:0/task:0/device:CPU:0")


def chain(worker, ops, repeated):
    placed = _placement(worker)
    with placed():
        x = tf.identity(inputs.vector(16, "float32"))

    def step():
        with placed():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = tf.reduce_sum(inputs.chain(tf, x, ops))
            return tape.gradient(y, x).numpy()

    return step


def train(worker, sizes, traced):
    placed = _placement(worker)
    arrays, x, labels = inputs.network(*sizes)
    with placed():
        weights = w1, b1, w2, b2 = [tf.Variable(array) for array in arrays]
        x, labels = tf.identity(x), tf.identity(labels)

    def step():
        with placed():
            with tf.GradientTape() as tape:
                logits = tf.nn.relu(x @ w1 + b1) @ w2 + b2
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
            for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
                weight.assign_sub(inputs.RATE * gradient, read_value=False)
            return loss.numpy()

    return step


if __name__ == "__main__":
    tf.distribute.Server({"worker": [f"127.0.0.1:{sys.argv[1]}"]}, job_name="worker", task_index=0).join()
