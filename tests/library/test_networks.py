"""Layers and convolutions, against their definitions written out in NumPy and SciPy."""

import numpy as np
import pytest
from scipy import signal, special, stats
from support import answer, problem

import tapewire.client as tw

close = np.testing.assert_allclose


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def correlated(x, kernel, stride, sides, dilation, groups):
    """One channel at a time, by SciPy."""
    *window, in_group, outputs = kernel.shape
    full = np.zeros([*((taps - 1) * dilation + 1 for taps in window), in_group, outputs])
    full[(slice(None, None, dilation),) * len(window)] = kernel
    padded = np.pad(x, [(0, 0), *sides, (0, 0)])
    maps = [
        signal.correlate(np.split(padded, groups, -1)[o * groups // outputs], full[None, ..., o], "valid", "direct")
        for o in range(outputs)
    ]
    return np.concatenate(maps, -1)[(slice(None), *[slice(None, None, stride)] * len(window))]


CONVOLUTIONS = [
    ((2, 9, 4), (3, 2, 6), 2, [(3, 0)], 1, 2),
    ((2, 8, 3), (2, 1, 3), 1, [(1, 1)], 3, 3),
    ((1, 7, 6, 2), (3, 2, 2, 3), 3, [(0, 2), (1, 1)], 2, 1),
    ((2, 5, 4, 3, 2), (2, 2, 1, 1, 4), 2, [(1, 2), (0, 0), (1, 0)], 2, 2),
]


@pytest.mark.parametrize(("shape", "window", "stride", "sides", "dilation", "groups"), CONVOLUTIONS)
def test_a_convolution_and_its_transpose(blocking, shape, window, stride, sides, dilation, groups):
    x, kernel, moves = normal(*shape), normal(*window), (stride, sides, dilation, groups)
    maps = correlated(x, kernel, *moves)
    close(tw.conv(blocking.tensor(x), kernel, *moves).numpy(), maps, atol=1e-13, strict=True)

    seed = blocking.tensor(normal(*maps.shape))
    unreached = np.subtract(shape, tw.conv_transpose(seed, kernel, *moves).shape)[1:-1].tolist()
    back = tw.conv_transpose(seed, kernel, *moves, output_padding=unreached).numpy()
    for probe in (x, np.cos(x)):
        close((back * probe).sum(), (correlated(probe, kernel, *moves) * seed.numpy()).sum())


def test_the_gaps_in_and_between_windows_take_no_memory(either_tier):
    x, kernel, far = normal(1, 3, 2, 2), normal(3, 3, 2, 1), 2**61
    for moves, taps in [((1, "SAME", far), kernel), ((1, far, far), kernel), ((1, 0, far), kernel[1:2, 1:2])]:
        maps, pull = tw.vjp(lambda x, k, moves=moves: tw.conv(x, k, *moves), either_tier.tensor(x), taps)
        close(maps.numpy(), x @ kernel[1, 1])
        by_x, by_kernel = either_tier.read(pull(maps))
        close(by_x, x @ kernel[1, 1] @ kernel[1, 1].T)
        close(by_kernel.sum((0, 1)), np.einsum("nhwc,nhwo->co", x, x @ kernel[1, 1]))
    strided = either_tier.function(lambda x: tw.conv(x, kernel[:1, :1], far, far))(x).numpy()
    close(strided[0, ..., 0], np.diag([0, x[0, 0, 0] @ kernel[0, 0, :, 0], 0]))


def test_gelu_of_float16_has_a_slope_in_its_tails(blocking):
    x = blocking.tensor(np.float16([-300, 300]))
    assert tw.grad(lambda x: tw.sum(tw.gelu(x, approximate=True)))(x).numpy().tolist() == [0, 1]


@pytest.mark.parametrize("taps", [1, 3, 4])
def test_same_padding_divides_and_multiplies_the_size(blocking, taps):
    x, kernel = blocking.tensor(normal(1, 6, 2)), normal(taps, 2, 2)
    maps, pull = tw.vjp(lambda x: tw.conv(x, kernel, 2, "SAME"), x)
    assert maps.shape == (1, 3, 2)
    close(tw.conv_transpose(maps, kernel, 2, "SAME").numpy(), pull(maps)[0].numpy(), strict=True)


@pytest.mark.parametrize("shape", [(2, 7, 3), (1, 5, 4, 2), (2, 5, 3, 4, 2)])
@pytest.mark.parametrize(("ours", "theirs"), [(tw.max_pool, np.nanmax), (tw.avg_pool, np.nanmean)])
def test_pooling_leaves_padding_out(blocking, shape, ours, theirs):
    x, axes = normal(*shape) - 5, tuple(range(1, len(shape) - 1))
    padded = np.pad(x, [(0, 0), *[(1, 1)] * len(axes), (0, 0)], constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, [3] * len(axes), axes)
    expected = theirs(windows, tuple(-axis for axis in axes))[(slice(None), *[slice(None, None, 2)] * len(axes))]
    close(ours(blocking.tensor(x), 3, 2, 1).numpy(), expected, strict=True)


def test_activations_keep_their_tails(blocking):
    x = np.array([-30, -8, -1, 0, 0.5, 9, 800])
    values = blocking.tensor(x)
    close(tw.gelu(values).numpy(), x * stats.norm.cdf(x), rtol=1e-12)
    close(tw.grad(lambda x: tw.sum(tw.gelu(x)))(values).numpy(), stats.norm.cdf(x) + x * stats.norm.pdf(x), rtol=1e-12)
    close(tw.gelu(values, True).numpy(), x * (1 + np.tanh((x + 0.044715 * x**3) * (2 / np.pi) ** 0.5)) / 2, atol=1e-15)
    close(tw.silu(values).numpy(), x * special.expit(x))


def test_normalisation(blocking):
    x, scale, offset = normal(4, 3, 5) + 1e6, normal(5), normal(1, 5)
    values = blocking.tensor(x)
    close(tw.layer_norm(values, scale, offset, epsilon=0).numpy(), stats.zscore(x, -1) * scale + offset, atol=1e-8)
    close(tw.batch_norm(values, epsilon=0).numpy(), stats.zscore(x, (0, 1)), atol=1e-8)
    close(tw.batch_norm(values, mean=offset, variance=[3] * 5, epsilon=1).numpy(), (x - offset) / 2)
    half = blocking.tensor(np.float16([[-300, 300]]))
    close(tw.layer_norm(half).numpy(), np.float16([[-1, 1]]), strict=True)


def test_running_statistics_follow_the_batches(blocking):
    x = normal(6, 2)
    mean, variance = (blocking.variable(np.full(2, start), trainable=False) for start in (0.0, 1.0))
    step = blocking.function(lambda x: tw.batch_norm(x, mean=mean, variance=variance, momentum=0.5, epsilon=0))
    for _ in range(2):
        close(step(blocking.tensor(x)).numpy(), stats.zscore(x))
    close(mean.numpy(), 0.75 * x.mean(0))
    close(variance.numpy(), 0.25 + 0.75 * x.var(0, ddof=1))


def test_normalising_an_array_by_tensors(blocking):
    x, scale = normal(5, 3), blocking.tensor([1.0, 2, 3])
    for norm, axis in [(tw.layer_norm, 1), (tw.batch_norm, 0)]:
        close(norm(x, scale, epsilon=0).numpy(), stats.zscore(x, axis) * [1, 2, 3])


def test_replicas_with_uneven_batches(url):
    with tw.connect_blocking(url, replicas=2) as ctx:
        for x, kernel in [(normal(5, 6, 2), normal(3, 2, 2)), (normal(3, 4, 3, 3, 1), normal(2, 2, 2, 1, 2))]:
            parts, whole = (tw.max_pool(tw.conv(given, kernel), 2) for given in (ctx.shard(x), ctx.tensor(x)))
            close(np.concatenate(ctx.read(list(tw.shards(parts)))), whole.numpy(), strict=True)
            with pytest.raises(tw.InvalidArgumentError, match="not the same on every replica"):
                tw.top_k(parts, 1)
        x, (mean, variance) = normal(5, 2), (ctx.variable(np.ones(2), mirrored=True) for _ in range(2))
        tw.batch_norm(ctx.shard(x), mean=mean, variance=variance, momentum=1)
        close(mean.numpy(), (x[:3].mean(0) + x[3:].mean(0)) / 2)
        close(variance.numpy(), (x[:3].var(0, ddof=1) + x[3:].var(0, ddof=1)) / 2)


def test_attention_with_each_kind_of_mask(blocking):
    q, k, v = normal(2, 3, 4), normal(2, 5, 4), normal(2, 5, 6)
    seen = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 0, 1]], bool)

    def expected(seen, bias=0):
        weights = np.exp(q @ k.mT / 2 + bias) * seen
        return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v

    query, causal, bias = blocking.tensor(q), np.tri(3, 5, dtype=bool), np.where(seen, normal(3, 5), -np.inf)
    close(tw.attention(query, k, v).numpy(), expected(True))
    close(tw.attention(query, k, v, causal=True).numpy(), expected(causal))
    close(tw.attention(query, k, v, seen, causal=True).numpy(), expected(seen & causal))
    close(tw.attention(query, k, v, seen.tolist()).numpy(), expected(seen))
    close(tw.attention(query, k, v, bias).numpy(), expected(True, bias))
    for mask in (seen, bias):
        slope = tw.grad(lambda q, mask=mask: tw.sum(tw.attention(q, k, v, mask)))(query).numpy()
        assert (slope[:, 1] == 0).all() and (abs(slope[:, ::2]) > 0).all()


def test_an_lstm_cell(blocking):
    x, h, c, w, u, b = normal(2, 5), normal(2, 3), normal(1, 3), normal(5, 12), normal(3, 12), normal(12)
    i, f, g, o = np.split(x @ w + h @ u + b, 4, -1)
    state = special.expit(f) * c + special.expit(i) * np.tanh(g)
    found = tw.lstm_cell(blocking.tensor(x), h, c, w, u, b)
    close(blocking.read(list(found)), [special.expit(o) * np.tanh(state), state])


def test_top_k_takes_the_earlier_of_equals(blocking):
    x = blocking.tensor([[1.0, 7], [3, 7], [3, 9], [0, 7]])
    values, places = tw.top_k(x, 3, axis=0)
    assert (values.numpy().T.tolist(), places.numpy().T.tolist()) == ([[3, 3, 1], [9, 7, 7]], [[1, 2, 0], [2, 0, 1]])
    assert tw.grad(lambda x: tw.sum(tw.top_k(x, 1)[0]))(x).numpy().tolist() == [[0, 1]] * 4


def test_dropout_draws_afresh_and_its_gradient_agrees(blocking):
    x = blocking.tensor(np.ones(4000, "float32"))
    step = blocking.function(lambda x: tw.vjp(lambda x: tw.dropout(x, 0.75), x)[1](x)[0])
    first, second = step(x).numpy(), step(x).numpy()
    assert set(first) == {0, 4} and abs(first.mean() - 1) < 0.2 and (first != second).any()
    kept, pull = tw.vjp(lambda x: tw.dropout(x, 0.5), x)
    close(pull(x)[0].numpy(), kept.numpy(), strict=True)
    close(tw.dropout(x, 0.5, seed=1).numpy(), tw.dropout(x, 0.5, seed=1).numpy())


def test_layers_in_a_formula(http):
    question = {"expr": "v, i = top_k(conv(x, ones((2, 1, 1)))[0, :, 0], 1)\nv[0]", "wrt": "x"}
    reply = answer(http.post("/v1/grad", json=question | {"inputs": {"x": [[[1], [5], [2], [0]]]}}))
    assert (reply["value"], reply["gradients"]["x"]) == (7, [[[0], [1], [1], [0]]])


@pytest.mark.parametrize(
    ("expr", "words"),
    [
        ("conv(x[0, 0], x[0, 0])", "convolve"),
        ("conv(x, ones((2, 2, 6)))", "channels last"),
        ("conv(x, ones((9, 4, 1)))", "does not fit"),
        ("conv(x, ones((2, 4, 1)), padding='full')", "SAME"),
        ("conv(x, ones((2, 4, 1)), stride=[1, 1])", "stride"),
        ("conv_transpose(x, ones((2, 1, 4)), padding=9)", "whole result"),
        ("batch_norm(x, mean=x[0, 0], variance=x[0, 0], momentum=0.1)", "variables"),
        ("top_k(x, 5)[0]", "only 4"),
    ],
)
def test_mistakes_are_named(http, expr, words):
    reply = http.post("/v1/grad", json={"expr": expr, "inputs": {"x": normal(1, 3, 4).tolist()}})
    problem(reply, "INVALID_ARGUMENT", words)
