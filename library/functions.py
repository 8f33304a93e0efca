"""The functions that formulas can call, which the Python client offers under the same names.

Importing a subject adds its functions to the table. They are listed in this order.
"""

# ruff: noqa: F401, I001
from tapewire.library import basic, elementary, making, reductions, shapes, sequences
from tapewire.library import bits
from tapewire.library.arrays import axes, searching
from tapewire.library import complex_parts, fourier
from tapewire.library.linalg import products, solving, decompositions
from tapewire.library.densities import continuous, discrete, multivariate, cumulative
from tapewire.library.networks import layers, convolutions
from tapewire.library.registry import FUNCTIONS, descriptions

__all__ = ["FUNCTIONS", "descriptions"]
