"""The same networks in PyTorch's own layers. Each takes the weights and a batch, sets `grad`, and gives the loss."""

import functools

import torch
from torch.nn import functional

from benchmarks.networks.data import BLOCKS, HEADS, LAYERS


def parameter(name, array):
    """In PyTorch's layout, with outputs first. Filters stay channels last in memory, which is its quicker way."""
    found = torch.tensor(array)
    if array.ndim == 4:
        found = found.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    elif array.ndim == 2 and name not in ("tokens", "places"):
        found = found.T.contiguous()
    return found.requires_grad_()


def _differentiated(loss):
    def step(weights, *batch):
        (found := loss(weights, *batch)).backward()
        return found

    return step


def _dense(weights, name, x):
    return functional.linear(x, weights[name], weights[f"{name}_bias"])


@_differentiated
def transformer(weights, tokens, following):
    def norm(name, x):
        return functional.layer_norm(x, x.shape[-1:], weights[f"{name}_scale"], weights[f"{name}_offset"])

    dense = functools.partial(_dense, weights)
    x = functional.embedding(tokens, weights["tokens"]) + weights["places"]
    for i in range(LAYERS):
        heads = dense(f"qkv{i}", norm(f"first{i}", x)).reshape(*tokens.shape, 3, HEADS, -1)
        seen = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + dense(f"mix{i}", seen.transpose(1, 2).reshape(x.shape))
        x = x + dense(f"down{i}", functional.gelu(dense(f"up{i}", norm(f"second{i}", x))))
    return functional.cross_entropy(dense("head", norm("last", x)).flatten(0, 1), following.flatten())


@_differentiated
def resnet(weights, images, labels):
    def convolved(name, x, stride=1):
        # With a stride of 2, "SAME" pads the far ends only.
        x = x if stride == 1 else functional.pad(x, (0, 1, 0, 1))
        x = functional.conv2d(x, weights[name], stride=stride, padding=int(stride == 1))
        return functional.batch_norm(x, None, None, weights[f"{name}_scale"], weights[f"{name}_offset"], training=True)

    x = torch.relu(convolved("stem", images.permute(0, 3, 1, 2)))
    for i, (_, stride) in enumerate(BLOCKS):
        skipped = functional.conv2d(x, weights[f"skip{i}"], stride=stride) if stride > 1 else x
        x = torch.relu(convolved(f"second{i}", torch.relu(convolved(f"first{i}", x, stride))) + skipped)
    return functional.cross_entropy(_dense(weights, "head", x.mean((2, 3))), labels)


@functools.cache
def _recurrent(inputs, width):
    return torch.nn.LSTM(inputs, width)


@_differentiated
def lstm(weights, sequences, labels):
    own = {"weight_ih_l0": weights["input"], "weight_hh_l0": weights["state"], "bias_ih_l0": weights["input_bias"]}
    own["bias_hh_l0"] = torch.zeros_like(weights["input_bias"])
    _, (h, _) = torch.func.functional_call(_recurrent(sequences.shape[-1], weights["state"].shape[1]), own, sequences)
    return functional.cross_entropy(_dense(weights, "head", h[0]), labels)


def _perceptron(weights, activation, x):
    last = len(weights) // 2 - 1
    for i in range(last):
        x = activation(_dense(weights, f"layer{i}", x))
    return _dense(weights, f"layer{last}", x)


@_differentiated
def laplacian(weights, points, source):
    def slopes(y):
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    x = points.detach().requires_grad_()
    first = slopes(_perceptron(weights, torch.tanh, x))
    return ((sum(slopes(first[:, i])[:, i] for i in range(x.shape[1])) - source) ** 2).mean()


def per_example(weights, images, labels):
    def loss(weights, image, label):
        return functional.cross_entropy(_perceptron(weights, torch.relu, image), label)

    detached = {name: weight.detach() for name, weight in weights.items()}
    gradients, losses = torch.vmap(torch.func.grad_and_value(loss), (None, 0, 0))(detached, images, labels)
    norms = torch.stack([g.flatten(1).norm(dim=1) for g in gradients.values()]).norm(dim=0)
    shares = 1 / norms.clamp(min=1) / len(labels)
    for name, weight in weights.items():
        weight.grad = torch.tensordot(shares, gradients[name], 1)
    return losses.mean()
