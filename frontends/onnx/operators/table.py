"""Every operator that is written here. Importing a file adds its operators to the table."""

# ruff: noqa: F401
from tapewire.frontends.onnx.operators import (
    control,
    elementwise,
    indexing,
    layers,
    random,
    recurrent,
    reductions,
    resizing,
    shapes,
    signals,
    windows,
)
from tapewire.frontends.onnx.operators.ml import features, predictors, trees
from tapewire.frontends.onnx.operators.registry import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator"]
