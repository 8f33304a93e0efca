"""`checkpoint` changes no gradient, and lowers the peak of memory."""

import numpy as np
import pytest

import tapewire.client as tw

X = np.random.default_rng(0).normal(size=(256, 32))


def deep_network(wrap):
    @wrap
    def block(h, w):
        for _ in range(8):
            h = tw.tanh(h @ w)
        return h

    def loss(w):
        h = X
        for _ in range(8):
            h = block(tw.ops.Identity(h), w)
        return tw.sum(h)

    return loss


def long_scan(wrap):
    """64 steps, as 8 stretches of 8."""

    def loss(w):
        stretch = wrap(lambda h, steps: tw.scan(lambda h, step: (tw.tanh(h @ w + step), None), h, steps))
        return tw.sum(tw.scan(stretch, X, np.linspace(-1, 1, 64).reshape(8, 8))[0])

    return loss


def one_scan(_):
    return lambda w: tw.sum(tw.scan(lambda h, step: (tw.tanh(h @ w + step), None), X, np.linspace(-1, 1, 64))[0])


def gradient_and_peak(url, loss, traced):
    with tw.connect_blocking(url) as ctx:
        gradient = ctx.function(tw.grad(loss)) if traced else tw.grad(loss)
        return gradient(np.eye(32) + 0.01).numpy(), ctx.stats()["bytes_peak"]


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize(("plain", "model"), [(deep_network, deep_network), (one_scan, long_scan)])
def test_it_lowers_the_peak(url, plain, model, traced):
    expected, high = gradient_and_peak(url, plain(lambda f: f), traced)
    found, low = gradient_and_peak(url, model(tw.checkpoint), traced)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    assert low < high / 2


def test_the_second_run_draws_the_same_numbers(blocking):
    noisy = tw.checkpoint(lambda x, shape: x * tw.ops.RandomNormal(shape=shape), static_argnums=1)
    value, pullback = tw.vjp(lambda x: noisy(x, [4]), np.ones(4))
    assert pullback(np.ones(4))[0].numpy().tolist() == value.numpy().tolist()
