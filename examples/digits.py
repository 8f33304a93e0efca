"""What the two digit examples share: the data, and a training loop with a progress bar.

The images are the test set of E. Alpaydin and C. Kaynak's Optical Recognition of Handwritten Digits (UCI
Machine Learning Repository), which scikit-learn ships.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import tapewire.client as tw


def service_url(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="where the service is (default: %(default)s)")
    return parser.parse_args().url


def split_digits():
    """Training images, held-out images, and the labels of each. A quarter is held out."""
    images, labels = load_digits(return_X_y=True)
    return train_test_split((images / 16).astype(np.float32), labels, test_size=0.25, random_state=0, stratify=labels)


def initial_weights(rng, *shape):
    return (rng.normal(size=shape) * np.sqrt(2 / np.prod(shape[:-1]))).astype(np.float32)


def cross_entropy(logits, labels):
    losses, _ = tw.ops.SparseSoftmaxCrossEntropyWithLogits(logits, labels)
    return tw.mean(losses)


async def train(step, images, labels, rng, epochs, batch=32):
    """Only each epoch's last loss is read, so the steps between are never waited for."""
    with trange(epochs, unit="epoch") as progress:
        for _ in progress:
            order = rng.permutation(len(images))
            for rows in order[: len(order) // batch * batch].reshape(-1, batch):
                loss = step(images[rows], labels[rows])
            progress.set_postfix(loss=f"{await loss:.4f}")


async def report(logits, labels, wanted):
    accuracy = await tw.mean(tw.argmax(logits, axis=1) == labels)
    print(f"held-out accuracy: {accuracy:.1%}")
    if accuracy < wanted:
        raise SystemExit(f"that is below {wanted:.0%}")
