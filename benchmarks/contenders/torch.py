import torch
from torch.nn import functional

from benchmarks import inputs
from benchmarks.networks import data
from benchmarks.networks import torch as networks


def chain(_, ops, repeated):
    x = torch.tensor(inputs.vector(16, "float32"), requires_grad=True)
    return lambda: torch.autograd.grad(inputs.chain(torch, x, ops).sum(), x)[0].numpy()


def train(_, sizes, traced):
    arrays, x, labels = inputs.network(*sizes)
    weights = w1, b1, w2, b2 = [torch.tensor(array, requires_grad=True) for array in arrays]
    x, labels = torch.tensor(x), torch.tensor(labels)

    def step():
        loss = functional.cross_entropy(torch.relu(x @ w1 + b1) @ w2 + b2, labels)
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.sub_(gradient, alpha=inputs.RATE)
        return loss.item()

    return step


def train_conv(_, batch):
    (filters, b1, dense, b2), x, labels = inputs.conv_network(batch)
    # PyTorch has channels before rows and columns.
    dense = dense.reshape(16, inputs.FILTERS, 10).transpose(1, 0, 2).reshape(-1, 10)
    arrays = [filters.transpose(3, 2, 0, 1).copy(), b1, dense, b2]
    weights = filters, b1, dense, b2 = [torch.tensor(array, requires_grad=True) for array in arrays]
    x, labels = torch.tensor(x.reshape(batch, 1, 8, 8)), torch.tensor(labels)
    optimizer = torch.optim.Adam(weights, eps=1e-12)

    def step():
        pooled = functional.max_pool2d(torch.relu(functional.conv2d(x, filters, b1, padding=1)), 2)
        loss = functional.cross_entropy(pooled.reshape(batch, -1) @ dense + b2, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def network(_, name, size, is_plain):
    arrays, *batch = getattr(data, name)(size)
    weights = {key: networks.parameter(key, array) for key, array in arrays.items()}
    optimizer, batch = torch.optim.Adam(weights.values(), eps=1e-12), list(map(torch.tensor, batch))

    def step():
        optimizer.zero_grad()
        loss = getattr(networks, name)(weights, *batch)
        optimizer.step()
        return loss.item()

    return step
