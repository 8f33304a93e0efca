"""What is timed, against whom, and the ratio that it should stay under."""

from typing import NamedTuple

SMALL, LARGE = (64, 64, 32), (784, 512, 256)
EAGER_PEERS = ("TF in-process", "TF remote", "PyTorch")


class Row(NamedTuple):
    label: str
    work: str
    arguments: dict
    # The first peer is the one that the target is a ratio to.
    peers: tuple
    target: float | None = None


ROWS = [
    Row(
        "1,000 eager ops with the gradient, no plan reused",
        "chain",
        {"ops": 1000, "repeated": False},
        EAGER_PEERS,
        1 / 3,
    ),
    Row("eager step, 64-64-10, batch 32", "train", {"sizes": SMALL, "traced": False}, EAGER_PEERS, 1),
    Row("eager step, 784-512-10, batch 256", "train", {"sizes": LARGE, "traced": False}, EAGER_PEERS, 1),
    Row("1,000 eager ops with the gradient, repeated", "chain", {"ops": 1000, "repeated": True}, ("PyTorch",), 2),
    Row("10,000 eager ops with the gradient, repeated", "chain", {"ops": 10_000, "repeated": True}, ("PyTorch",)),
    Row("traced step, 64-64-10, batch 32", "train", {"sizes": SMALL, "traced": True}, ("PyTorch",), 1.5),
    Row("traced step, 784-512-10, batch 256", "train", {"sizes": LARGE, "traced": True}, ("PyTorch",), 1.2),
    Row("traced convolutional step with Adam, batch 32", "train_conv", {"batch": 32}, ("PyTorch",), 3),
    Row(
        "tanh and exp formula, 4M float32",
        "formula",
        {"name": "smooth", "size": 4_000_000, "dtype": "float32"},
        ("jax.jit",),
        0.6,
    ),
    Row(
        "Rosenbrock, 1M float64",
        "formula",
        {"name": "rosenbrock", "size": 1_000_000, "dtype": "float64"},
        ("jax.jit",),
        0.6,
    ),
    Row(
        "Rosenbrock, 10M float64",
        "formula",
        {"name": "rosenbrock", "size": 10_000_000, "dtype": "float64"},
        ("jax.jit",),
    ),
    Row("Scan of 10,000 steps with the gradient", "scan", {"steps": 10_000}, ("jax.jit",)),
    Row("Scan of 100,000 steps with the gradient", "scan", {"steps": 100_000}, ("jax.jit",)),
    Row("/v1/grad of 10-D Rosenbrock, plain HTTP", "grad_request", {}, ("bare route",), 1.5),
    Row("256 MB up", "upload", {}, ("bare route",), 1.4),
    Row("256 MB down", "download", {}, ("bare route",), 1.4),
]
