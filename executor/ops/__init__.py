"""The op table. Importing a family adds its records to `record.OPS`."""

# ruff: noqa: F401
from tapewire.executor.ops import control, parallel, random, variables
from tapewire.executor.ops.arrays import building, indexing, scattering, sorting, views
from tapewire.executor.ops.math import (
    bits,
    broadcasting,
    complex_parts,
    decompositions,
    einsum,
    fourier,
    linalg,
    masking,
    matmul,
    reductions,
    stable_forms,
    unary,
)
from tapewire.executor.ops.nn import convolution, layers, pooling
from tapewire.executor.ops.special import functions, tails
