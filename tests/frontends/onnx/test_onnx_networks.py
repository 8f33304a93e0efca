"""Networks from PyTorch's two exporters, against PyTorch's values and gradients. export_networks.py made them."""

import numpy as np
import pytest
from onnx_support import DATA, define
from support import answer

import tapewire.client as tw


def assert_close(found, expected, name=""):
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=2e-5 * max(np.abs(expected).max(), 1), err_msg=name)


def value_and_gradients(context, network, x):
    x = context.tensor(x)
    with context.tape(x) as tape:
        y = network(x)
        loss = tw.sum(tw.sin(y))
    return context.read([y, tape.gradient(loss, {"x": x, **network.weights})])


@pytest.mark.parametrize("name", ["convolutional", "transformer", "recurrent"])
def test_a_scripted_network_has_pytorchs_parameters_and_gradients(blocking, name):
    expected = np.load(DATA / f"{name}.npz")
    network = blocking.load_onnx(DATA / f"{name}-scripted.onnx", trainable=True)
    y, gradients = value_and_gradients(blocking, network, expected["x"])
    assert_close(y, expected["y"])
    assert {f"d:{key}" for key in gradients} == set(expected) - {"x", "y"}
    for key, gradient in gradients.items():
        assert_close(gradient, expected[f"d:{key}"], key)


@pytest.mark.parametrize("name", ["convolutional", "transformer", "recurrent"])
def test_an_exported_network_trains_its_parameters_and_none_of_its_constants(blocking, name):
    """That exporter transposes and joins some parameters, and makes initializers of masks and scales."""
    expected = np.load(DATA / f"{name}.npz")
    network = blocking.load_onnx(DATA / f"{name}-exported.onnx", trainable=True)
    y, gradients = value_and_gradients(blocking, network, expected["x"])
    assert_close(y, expected["y"])
    assert_close(gradients["x"], expected["d:x"])
    ours = np.concatenate([gradient.ravel() for gradient in gradients.values()])
    theirs = np.concatenate([expected[key].ravel() for key in expected if key.startswith("d:")])
    assert_close(np.sort(ours), np.sort(theirs))


def test_it_is_mapped_and_differentiated_forwards_within_a_traced_function(blocking):
    expected = np.load(DATA / "convolutional.npz")
    network = blocking.load_onnx(DATA / "convolutional-scripted.onnx")
    x = blocking.tensor(expected["x"])
    assert_close(tw.vmap(lambda image: network(image[None])[0])(x).numpy(), expected["y"])
    slope = blocking.function(lambda x: tw.jvp(lambda x: tw.sum(tw.sin(network(x))), (x,), (x,))[1])
    assert_close(slope(x).numpy(), (expected["d:x"] * expected["x"]).sum())


@pytest.mark.parametrize("name", ["convolutional", "transformer", "recurrent"])
def test_replicas_share_its_weights_and_sum_their_gradients(url, name):
    expected = np.load(DATA / f"{name}.npz")
    with tw.connect_blocking(url, replicas=3) as context:
        network = context.load_onnx(DATA / f"{name}-scripted.onnx", trainable=True)
        with context.tape() as tape:
            loss = tw.sum(tw.sin(network(context.shard(expected["x"]))))
        for key, gradient in context.read(tape.gradient(loss, network.weights)).items():
            assert_close(gradient, expected[f"d:{key}"], key)


def test_channels_are_not_moved_between_convolutions(caller):
    answer(define(caller, (DATA / "convolutional-exported.onnx").read_bytes()))
    answer(caller.post("/ops", op="Call", inputs=[np.zeros((1, 2, 9, 8)).tolist()], attrs={"function": "f"}))
    (plan,) = answer(caller.get("/functions/f"))["plans"]
    ops = plan["ops"]
    assert "Transpose" not in ops[ops.index("Conv2D") : ops.index("MaxPool")]


async def test_fine_tuning_lowers_the_loss(ctx):
    x = np.load(DATA / "transformer.npz")["x"]
    network = await ctx.load_onnx(DATA / "transformer-exported.onnx", trainable=True)
    optimizer = tw.Adam(network.variables, 0.02)

    @ctx.function
    def step(x):
        with ctx.tape() as tape:
            loss = tw.mean((network(x=x)[..., 0] - x[..., 0]) ** 2)
        optimizer.step(tape.gradient(loss, network.variables))
        return loss

    losses = await ctx.read([step(x) for _ in range(20)])
    assert losses[-1] < 0.5 * losses[0]
