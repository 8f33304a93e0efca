"""The formulas' functions, for tensors: `tw.sum`, `tw.tanh` and the rest."""

from tapewire.executor.ops.functions import FUNCTIONS as _FUNCTIONS

__all__ = sorted(_FUNCTIONS)
globals().update(_FUNCTIONS)
