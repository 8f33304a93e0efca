"""Each network takes the layers to use, the weights and a batch. It gives the loss and the weights' gradients."""

import functools

import tapewire.client as tw
from benchmarks.networks.data import BLOCKS, HEADS, LAYERS


def _differentiated(loss):
    return lambda layers, weights, *batch: tw.value_and_grad(functools.partial(loss, layers))(weights, *batch)


def _dense(weights, name, x):
    return x @ weights[name] + weights[f"{name}_bias"]


def _norm(layer, weights, name, x):
    return layer(x, weights[f"{name}_scale"], weights[f"{name}_offset"])


def _cross_entropy(logits, labels):
    return tw.mean(tw.ops.SparseSoftmaxCrossEntropyWithLogits(logits, labels)[0])


@_differentiated
def transformer(layers, weights, tokens, following):
    dense, norm = functools.partial(_dense, weights), functools.partial(_norm, layers.layer_norm, weights)
    x = tw.ops.GatherV2(weights["tokens"], tokens) + weights["places"]
    for i in range(LAYERS):
        heads = dense(f"qkv{i}", norm(f"first{i}", x)).reshape(*tokens.shape, 3, HEADS, -1)
        seen = layers.attention(*tw.transpose(heads, (2, 0, 3, 1, 4)), causal=True)
        x = x + dense(f"mix{i}", tw.transpose(seen, (0, 2, 1, 3)).reshape(x.shape))
        x = x + dense(f"down{i}", layers.gelu(dense(f"up{i}", norm(f"second{i}", x))))
    return _cross_entropy(dense("head", norm("last", x)), following)


@_differentiated
def resnet(layers, weights, images, labels):
    def convolved(name, x, stride=1):
        return _norm(layers.batch_norm, weights, name, layers.conv(x, weights[name], stride, "SAME"))

    x = tw.relu(convolved("stem", images))
    for i, (_, stride) in enumerate(BLOCKS):
        skipped = layers.conv(x, weights[f"skip{i}"], stride, "VALID") if stride > 1 else x
        x = tw.relu(convolved(f"second{i}", tw.relu(convolved(f"first{i}", x, stride))) + skipped)
    return _cross_entropy(_dense(weights, "head", tw.mean(x, (1, 2))), labels)


@_differentiated
def lstm(layers, weights, sequences, labels):
    def step(state, x):
        return layers.lstm_cell(x, *state, weights["input"], weights["state"], weights["input_bias"]), None

    start = tw.zeros((len(labels), len(weights["state"])), "float32")
    (h, _), _ = tw.scan(step, (start, start), sequences)
    return _cross_entropy(_dense(weights, "head", h), labels)


def _perceptron(weights, activation, x):
    last = len(weights) // 2 - 1
    for i in range(last):
        x = activation(_dense(weights, f"layer{i}", x))
    return _dense(weights, f"layer{last}", x)


@_differentiated
def laplacian(_, weights, points, source):
    slopes = tw.grad(lambda x: tw.sum(_perceptron(weights, tw.tanh, x)))
    curvatures = (tw.grad(lambda x, i=i: tw.sum(slopes(x)[:, i]))(points)[:, i] for i in range(points.shape[1]))
    return tw.mean((sum(curvatures) - source) ** 2)


def per_example(_, weights, images, labels):
    """Each example's gradient is clipped to norm 1, as private training does."""

    def loss(weights, image, label):
        return _cross_entropy(_perceptron(weights, tw.relu, image), label)

    losses, gradients = tw.vmap(tw.value_and_grad(loss), in_axes=(None, 0, 0))(weights, images, labels)
    norms = tw.sqrt(sum(tw.sum(g**2, tuple(range(1, g.ndim))) for g in gradients.values()))
    shares = 1 / tw.maximum(norms, 1) / len(labels)
    return tw.mean(losses), {
        name: tw.sum(g * shares.reshape(-1, *[1] * (g.ndim - 1)), 0) for name, g in gradients.items()
    }
