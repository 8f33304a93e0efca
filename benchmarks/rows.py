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
    # How closely the answers must agree.
    tolerance: float = 1e-4
    # For the ratio of the first answers.
    first_target: float | None = None

    @property
    def title(self):
        return self.label.format(**self.arguments)

    @property
    def contenders(self):
        return ["Tapewire", *self.peers]

    def resized(self, size):
        """The target is for the row's own size."""
        return (
            self._replace(arguments=self.arguments | {"size": size}, target=None, first_target=None)
            if "size" in self.arguments
            else self
        )


class Group(NamedTuple):
    """The rows of one table."""

    title: str
    rows: list
    # How long a contender is timed in each turn. With none, `estimation.py` times the rows.
    turn_s: float | None
    # Long enough for native code to be ready.
    warm_up_s: float = 2.0


def _problem(name, label, size, target, tolerance=1e-9):
    return Row(f"{name}: {label}", "problem", {"name": name, "size": size}, ("jax.jit",), target, tolerance)


def _model(name, label, size):
    return Row(label, "model", {"name": name, "size": size}, ("jax.jit",), 1, 1e-8, first_target=0.5)


def _equation(name, label, size):
    return Row(label, "equation", {"name": name, "size": size}, ("Diffrax",), 1, 1e-5, first_target=0.5)


def _network(name, label, size, target, is_plain=False):
    arguments = {"name": name, "size": size, "is_plain": is_plain}
    return Row(label + ", from plain ops" * is_plain, "network", arguments, ("PyTorch",), target, 1e-3)


BASICS = [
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

NETWORKS = [
    *(
        _network(*row, is_plain)
        for row in [
            ("transformer", "transformer, 4 layers of 128, batch {size} by 64", 16, 0.8),
            ("resnet", "ResNet-8, batch {size} of 32 by 32", 32, 1.1),
            ("lstm", "LSTM of 128, 100 steps, batch {size}", 32, 1.2),
        ]
        for is_plain in (False, True)
    ),
    _network("laplacian", "a network's Laplacian at {size:,} points, as a loss", 2048, 0.6),
    _network("per_example", "per-example gradients, 784-128-128-10, batch {size}", 64, 0.9),
]

PROBLEMS = [
    _problem("jacobian", "{size:,} residuals by 8 unknowns", 10_000, 2),
    _problem("hessian", "logistic regression, {size:,} by 200", 2000, 1),
    # The descents stop within about 1e-5 of the solution, at a step that rounding decides.
    _problem("saddle", "descent through an inner descent, {size}-D", 2, 2, tolerance=1e-4),
    _problem("llsq", "128 powers at {size:,} points", 1024, 1.5),
    _problem("lse", "log-sum-exp from its parts, {size:,}", 160_000, 1),
    _problem("ode", "10 Runge-Kutta steps on {size:,} states", 10_000, 1),
    _problem("gaussian_process", "likelihood, {size:,} points", 300, 1),
    _problem("groups", "regression with 100 groups, {size:,} rows", 5000, 1.8),
    _problem("garch", "GARCH(1, 1), {size:,} steps", 2000, 1.8),
    _problem("gmm", "{size:,} points, 25 components, 20 dimensions", 1000, 0.9),
    _problem("det", "by minors, {size} by {size}", 8, 0.9),
    _problem("kmeans", "{size:,} points, 50 clusters, 16 dimensions", 10_000, 1.1),
    _problem("kalman", "filter of 4 states, {size:,} steps", 1000, 0.35),
    _problem("ba", "bundle adjustment, {size:,} sightings", 30_000, 1.1),
    _problem("lstm", "2 layers of 14, {size:,} characters", 1024, 0.21),
]

MODELS = [
    _model("kalman", "Kalman filter of 4 states, {size:,} steps", 10_000),
    _model("hidden_markov", "hidden Markov model of 4 states, {size:,} steps", 10_000),
    _model("garch", "GARCH(1, 1), {size:,} steps", 10_000),
    _equation("lotka_volterra", "Lotka-Volterra equations at {size:,} times", 20),
    _equation("robertson", "Robertson's stiff equations at {size:,} times", 10),
]

# A fit's tolerance is a part of its standard errors. A posterior's time is that of 1,000 effective draws.
ESTIMATES = [
    Row("8 nonlinear regressions, the first fit of each", "regression", {}, ("SciPy with jax.jit",), 0.25, 0.01),
    Row("logistic mixed model, {size:,} groups of about 10 rows", "mixed_model", {"size": 5000}, ("lme4",), 1, 0.05),
    Row("median of 5 posteriors", "posterior", {}, ("NumPyro",), 1, first_target=0.5),
]

GROUPS = [
    Group("Basics", BASICS, 0.3),
    Group("Networks", NETWORKS, 0.3, warm_up_s=6.0),
    Group("GradBench and statistics", PROBLEMS, 0.15),
    Group("Models in formulas", MODELS, 0.15),
    Group("Fitting and sampling", ESTIMATES, None),
]
