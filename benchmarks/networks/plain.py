"""Layers as someone would write them from plain ops."""

import math

import numpy as np

import tapewire.client as tw


def _normalised(x, axis, scale, offset):
    centred = x - tw.mean(x, axis, keepdims=True)
    return centred / tw.sqrt(tw.mean(centred**2, axis, keepdims=True) + 1e-5) * scale + offset


def layer_norm(x, scale, offset):
    return _normalised(x, -1, scale, offset)


def batch_norm(x, scale, offset):
    return _normalised(x, (0, 1, 2), scale, offset)


def gelu(x):
    return 0.5 * x * (1 + tw.erf(x / math.sqrt(2)))


def attention(query, key, value, causal):
    scores = query @ tw.transpose(key, (0, 1, 3, 2)) / math.sqrt(query.shape[-1])
    return tw.softmax(tw.where(np.tri(key.shape[-2], dtype=bool), scores, -1e9) if causal else scores) @ value


def conv(x, kernel, stride, padding):
    return tw.ops.Conv2D(x, kernel, strides=[1, stride, stride, 1], padding=padding)


def lstm_cell(x, h, c, input_weights, state_weights, bias):
    gates, n = x @ input_weights + h @ state_weights + bias, h.shape[-1]
    c = tw.sigmoid(gates[:, n : 2 * n]) * c + tw.sigmoid(gates[:, :n]) * tw.tanh(gates[:, 2 * n : 3 * n])
    return tw.sigmoid(gates[:, 3 * n :]) * tw.tanh(c), c
