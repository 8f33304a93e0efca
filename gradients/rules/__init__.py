"""Gradient and tangent rules, built from ordinary ops so that they can be differentiated again."""

from tapewire.gradients.rules import (  # noqa: F401
    arrays,
    broadcasting,
    complex_numbers,
    decompositions,
    einsum,
    fourier,
    graph_tangents,
    graphs,
    images,
    linalg,
    matmul,
    networks,
    parallel,
    reductions,
    scan,
    special,
    unary,
)
