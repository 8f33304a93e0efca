"""Writes data/: small networks as PyTorch's two exporters give them, with PyTorch's own values and gradients.

It needs torch and onnxscript, which the tests do not: `python tests/frontends/onnx/export_networks.py`.
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

DATA = Path(__file__).parent / "data"


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, 1))
        self.grouped = nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2)
        self.norm = nn.GroupNorm(2, 4)
        self.up = nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        x = self.stem(x)
        x = x + nn.functional.silu(self.norm(self.grouped(x)))
        x = torch.cat([self.up(x), nn.functional.interpolate(x, scale_factor=2, mode="bilinear")], 1)
        return self.head(nn.functional.avg_pool2d(x, 3, 2, 1).tanh().mean((2, 3))).log_softmax(1)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(5, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        mask = torch.full((6, 6), -torch.inf).triu(1)
        return self.head(self.layer(self.embed(x), mask))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 5, batch_first=True)
        self.head = nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0][:, -1])


def export(name, network, shape):
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.4)
    network(torch.randn(shape))  # gives batch normalisation its statistics
    network.eval()
    example = (torch.randn(shape),)
    # Unless constants are folded, each weight keeps its name and layout, and so can be compared.
    scripted = {"dynamo": False, "do_constant_folding": False, "dynamic_axes": {"x": {0: "batch"}}}
    exported = {"dynamo": True, "external_data": False, "dynamic_shapes": [{0: "batch"}]}
    for suffix, options in {"scripted": scripted | {"opset_version": OPSETS[name]}, "exported": exported}.items():
        path = DATA / f"{name}-{suffix}.onnx"
        torch.onnx.export(network, example, path, input_names=["x"], **options)
        model = onnx.load(path)
        for node in model.graph.node:  # stack traces, with the paths of this machine
            node.ClearField("metadata_props")
            node.ClearField("doc_string")
        onnx.save(model, path)
    x = torch.randn(shape[0] + 1, *shape[1:], requires_grad=True)
    y = network(x)
    y.sin().sum().backward()
    gradients = {f"d:{key}": value.grad.numpy() for key, value in [("x", x), *network.named_parameters()]}
    np.savez(DATA / f"{name}.npz", x=x.detach().numpy(), y=y.detach().numpy(), **gradients)


OPSETS = {"convolutional": 11, "transformer": 14, "recurrent": 9}

if __name__ == "__main__":
    torch.manual_seed(0)
    export("convolutional", Convolutional(), (2, 2, 9, 8))
    export("transformer", Transformer(), (2, 6, 5))
    export("recurrent", Recurrent(), (2, 7, 3))
