"""Seeded random graphs of many kinds of op, with their inputs."""

import math

import numpy as np
from plans import applied, traced, with_gradients

from tapewire.executor.ir.graph_ops import bind_call, bind_if, bind_while
from tapewire.executor.ops.notation import op
from tapewire.executor.runtime.dispatcher import Term
from tapewire.gradients.transforms.graphs import scan
from tapewire.wire.errors import TapewireError

# These round alike in NumPy and in native code, so whole graphs of them must agree exactly.
EXACT_UNARY = "Abs Neg Square Relu Relu6 Sign Floor Ceil Round IsNan IsInf IsFinite LogicalNot"
EXACT_BINARY = (
    "AddV2 Sub Mul Maximum Minimum SquaredDifference Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd "
    "LogicalOr ReluGrad FloorDiv FloorMod"
)
FLOAT_BINARY = "_Weighted _Share _PassesTerm _PassesFactor"
SMOOTH_UNARY = "Tanh Sigmoid Softplus Sin Cos Erf Erfc Atan Elu LeakyRelu Neg Softmax LogSoftmax _TanhSlope"
DTYPES = ["float32", "float64", "float32", "float64", "int32", "int64", "int16", "int8", "uint8", "bool", "float16"]
SMALL_SHAPES = [(), (1,), (3,), (16,), (37,), (300,), (4, 5), (7, 1), (5, 33), (2, 3, 4), (3, 1, 18), (40, 3), (0, 3)]
LARGE_SHAPES = [(20_001,), (150, 131), (9000, 3), (3, 9000), (20, 30, 33), (300_000,), (700, 512)]


def strided(array, rng):
    """The same values in some other layout, and read-only."""
    if array.ndim == 0:
        return array[()]
    layout = rng.integers(4)
    if layout == 0:
        array = np.asfortranarray(array)
    elif layout == 1:
        array = np.ascontiguousarray(array[::-1])[::-1]
    array = array.view()
    array.flags.writeable = False
    return array


class Grower:
    """Adds one random op at a time to a list of terms."""

    def __init__(self, rng, terms, depth=0):
        self.rng, self.terms, self.depth = rng, list(terms), depth

    def pick(self, options):
        options = options.split() if isinstance(options, str) else options
        return options[self.rng.integers(len(options))]

    def term(self):
        return self.pick(self.terms[-3:] if self.rng.random() < 0.6 else self.terms)

    def partner(self, x):
        fitting = [
            y for y in self.terms if all(n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        return self.pick([y for y in fitting if y.ndim <= x.ndim])

    def axis(self, x):
        return int(self.rng.integers(max(x.ndim, 1)))

    def axes(self, x):
        return [axis for axis in range(x.ndim) if self.rng.random() < 0.6] or None

    def grow(self, count):
        for _ in range(count):
            try:
                results = self.pick(self.moves())(self.term())
            except TapewireError:  # these shapes or dtypes do not suit that op
                continue
            for y in results if isinstance(results, list | tuple) else [results]:
                if math.prod(y.shape) <= 800_000:
                    self.terms.append(y)
        return self.terms

    def moves(self):
        views = [self.cut, self.stencil, self.transpose, self.reshape, self.join, self.spread, self.gather]
        loops = [self.scan, self.branch] if self.depth < 2 else []
        return [self.unary, self.binary] * 5 + [self.reduce] * 3 + views + loops + self.more_moves()

    def bounds(self, x):
        ends = [[self.pick([None, None, *options]) for _ in x.shape] for options in ([1, 2], [-1, -2])]
        strides = [self.pick([1, 1, 1, 1, -1, 2, -3]) for _ in x.shape]
        begin, end = ([ends[(k + (step < 0)) % 2][i] for i, step in enumerate(strides)] for k in (0, 1))
        return {"begin": begin, "end": end, "strides": strides}

    def cut(self, x):
        bounds = self.bounds(x)
        piece = op("StridedSlice", x, **bounds)
        return [piece, op("_SliceAdd", x, self.unary(piece).astype(x.dtype.name), **bounds)]

    def stencil(self, x):
        lead = (slice(None),) * self.axis(x)
        if not x.ndim:
            return x
        change = x[(*lead, slice(1, None))] - x[(*lead, slice(None, -1))]
        return op(
            "Pad", change, paddings=[self.pick([[0, 1], [1, 0]]) if i == len(lead) else [0, 0] for i in range(x.ndim)]
        )

    def transpose(self, x):
        return op("Transpose", x, perm=self.rng.permutation(x.ndim).tolist())

    def reshape(self, x):
        return x.reshape(self.pick([(-1,), x.shape[::-1], (*x.shape, 1), (1, *x.shape)]))

    def join(self, x):
        joined = op(self.pick("ConcatV2 Pack"), x, self.unary(x), axis=self.axis(x))
        return [joined, *op("Split", joined, axis=0, num_split=2)] if joined.shape[0] % 2 == 0 else joined

    def spread(self, x):
        if self.rng.random() < 0.5:
            return op("Tile", x, multiples=[self.pick([1, 2]) for _ in x.shape])
        return op("BroadcastTo", x, shape=(2, *(3 if n == 1 else n for n in x.shape)))

    def indices(self, size, shape):
        return self.rng.integers(0, size or 1, shape).tolist()

    def gather(self, x):
        if 0 in x.shape:
            return x
        axis = self.axis(x)
        indices = self.indices(x.shape[axis] if x.ndim else 1, self.pick([(), (5,), (2, 19)]))
        rows = op("GatherV2", x, indices, axis=axis)
        return [rows, op("ScatterAdd", x, indices, self.summable(rows), axis=axis)] if x.dtype.name != "bool" else rows

    def body(self, *examples):
        """A graph whose first result is like its first argument."""

        def turn(carry, *others):
            terms = type(self)(self.rng, [*others, carry], self.depth + 1).grow(4)
            alike = [y for y in terms if y.handle.spec is carry.handle.spec]
            return [self.bounded(alike[-1]), alike[len(alike) // 2]]

        return traced(turn, *examples)

    def scan(self, x):
        rows = self.term()
        if not rows.ndim or not 0 < rows.shape[0] <= 7:
            rows = op("Pack", *[self.partner(x)] * 3)
        whole = self.partner(x)
        body, handles = self.body(x, rows[0], whole), [x.handle, rows.handle, whole.handle]
        results = scan(x.dispatcher, body, handles, 1, 1, rows.shape[0], bool(self.rng.integers(2)))
        return [Term(x.dispatcher, handle) for handle in results]

    def branch(self, x):
        y = self.partner(x)
        condition = op("Any", op("Greater", y, 2.1))
        return applied(bind_if(self.body(x, y), self.body(x, y)), condition, x, y)


class Exact(Grower):
    """Special values and every dtype. Only small whole numbers are summed, so the order does not matter."""

    def more_moves(self):
        moves = [self.cast, self.select, self.update, self.position, self.lookup, self.product, self.running]
        return [*moves, self.cast, self.check] + [self.repeat] * (self.depth < 2)

    def summable(self, x):
        if x.dtype.kind != "f":
            return x
        return op("SelectV2", op("IsNan", x), 1, op("Round", op("ClipByValue", x, -3, 3)))

    def unary(self, x):
        return op(self.pick(EXACT_UNARY), x)

    def binary(self, x):
        y = self.partner(x) if self.rng.random() < 0.7 else self.pick([2, -3, 0.3, 1])
        return op(self.pick(EXACT_BINARY + f" {FLOAT_BINARY}" * (x.dtype.kind == "f")), x, y)

    def reduce(self, x):
        name = self.pick("Sum Sum Mean Max Min All Any")
        x = self.summable(x.astype("float32") if name == "Mean" else x) if name in ("Sum", "Mean") else x
        return op(name, x, axis=self.axes(x), keep_dims=bool(self.rng.integers(2)))

    def bounded(self, x):
        return x

    def cast(self, x):
        dtype = self.pick(DTYPES)
        return (x if "float" in dtype else op("Abs", self.summable(x))).astype(dtype)

    def select(self, x):
        return op("SelectV2", self.partner(x).astype("bool"), x, self.partner(x))

    def update(self, x):
        return op(self.pick("Assign AssignAdd AssignSub"), x, self.partner(x))

    def position(self, x):
        return op(self.pick("ArgMax ArgMin"), x, axis=self.axis(x))

    def lookup(self, x):
        ids = op("Abs", self.summable(x.astype("float64"))) - self.pick([0, 1] * 8 + [1.5])
        depth = self.pick([2] + [4] * 15)
        if self.rng.random() < 0.5:
            return op("OneHot", ids, depth=depth)
        return op("UnsortedSegmentSum", self.summable(x), ids, num_segments=depth)

    def product(self, x):
        x, flip = self.summable(x), bool(self.rng.integers(2))
        if x.ndim >= 2 and x.shape[-1 if flip else -2] > 200:
            flip = not flip
        return op("BatchMatMulV2", x, x, adj_x=flip, adj_y=not flip)

    def running(self, x):
        flags = {name: bool(self.rng.integers(2)) for name in ("exclusive", "reverse")}
        return op("Cumsum", self.summable(x), axis=self.axis(x), **flags)

    def check(self, x):
        return op("CheckNumerics", x, message=f"after {len(self.terms)}") if self.rng.random() < 0.2 else x

    def repeat(self, x):
        inner, turns = self.body(x), self.pick([1, 2, 3] * 6 + [4])

        def turn(going, count, carry):
            return [count + 1 < turns, count + 1, applied(bind_call(inner), carry)[0]]

        count = x.full(x.handle.spec.with_shape(()).with_dtype(np.dtype("int64")), 0)
        return applied(bind_while(traced(turn, count < 1, count, x), 3), count < 1, count, x)[1:]


class Smooth(Grower):
    """Bounded, differentiable float64 ops, whose results differ only by rounding."""

    def more_moves(self):
        return [self.product, self.entropy]

    def summable(self, x):
        return x

    def bounded(self, x):
        return op("Tanh", x)

    def unary(self, x):
        return op(self.pick(SMOOTH_UNARY), x)

    def binary(self, x):
        y, name = self.partner(x), self.pick("AddV2 Sub Mul RealDiv Pow Xlogy Atan2 AddN")
        if name in ("RealDiv", "Xlogy", "Atan2"):
            return op(name, x, y * y + 1)
        return op(name, *{"Pow": (x * x + 1, op("Sin", y)), "AddN": (x, x * y, -x)}.get(name, (x, y)))

    def reduce(self, x):
        total = op(self.pick("Sum Mean LogSumExp"), x, axis=self.axes(x), keep_dims=bool(self.rng.integers(2)))
        return total * (max(math.prod(total.shape), 1) / max(math.prod(x.shape), 1))

    def product(self, x):
        flip = x.ndim >= 2 and x.shape[-1] < x.shape[-2]
        return op("BatchMatMulV2", x, op("Cos", x), adj_x=flip, adj_y=not flip) / max(*x.shape, 1, 1)

    def entropy(self, x):
        if self.rng.random() < 0.5 or not x.ndim:
            return op("SoftmaxCrossEntropyWithLogits", x, op("Softmax", -x))
        return op("SparseSoftmaxCrossEntropyWithLogits", x, self.indices(x.shape[-1], x.shape[:-1]))


def _shapes(rng, options):
    shape = options[rng.integers(len(options))]
    return [shape, shape, shape[-1:], tuple(n if rng.random() < 0.5 else 1 for n in shape), ()]


def exact_case(seed, large):
    rng = np.random.default_rng(seed)
    inputs, usual = [], DTYPES[rng.integers(len(DTYPES))]
    for shape in _shapes(rng, LARGE_SHAPES if large else SMALL_SHAPES):
        dtype = usual if rng.random() < 0.7 else DTYPES[rng.integers(len(DTYPES))]
        values = rng.integers(-4, 9, shape) * (0.7 if "float" in dtype else 1)
        if "float" in dtype:
            special = rng.choice([math.nan, math.inf, -math.inf, -0.0, 1e-40, 6e4], shape)
            values = np.where(rng.random(shape) < rng.choice([0, 0.002, 0.1]), special, values)
        with np.errstate(all="ignore"):
            inputs.append(strided(np.asarray(values).astype(dtype), rng))

    def function(*terms):
        grown = Exact(rng, terms[::-1]).grow(12 if large else 25)
        return [y for y in grown if rng.random() < 0.25] + grown[-2:]

    return traced(function, *inputs), inputs


def smooth_case(seed, large):
    rng = np.random.default_rng(seed)
    shapes = _shapes(rng, LARGE_SHAPES[:5] if large else SMALL_SHAPES[:-1])
    inputs = [strided(np.asarray(rng.standard_normal(shape)), rng) for shape in shapes]

    def function(*terms):
        grown = Smooth(rng, terms[::-1]).grow(8 if large else 14)
        return sum(op("Sum", op("Sin", y)) for y in grown[-4:] if 0 not in y.shape) + op("Sum", terms[0])

    return traced(with_gradients(function, len(inputs)), *inputs), inputs
