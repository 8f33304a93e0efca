"""Keeps the memory of the last large upload or download for a few seconds, in case another follows."""

import math
import threading
from collections import deque

import numpy as np

from tapewire.wire.dtypes import Array, DType, Shape
from tapewire.wire.leases import LEASED_BYTES, lend


class Spare:
    def __init__(self, kept_s: float) -> None:
        self._kept_s = kept_s
        # A block comes back from a finaliser, which may take no lock: appending to this needs none.
        self._blocks: deque[Array] = deque(maxlen=0)
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """As `np.empty`."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < LEASED_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            block = self._blocks.pop() if self._blocks else None
            self._blocks = deque(maxlen=1)
            if self._timer is not None:
                self._timer.cancel()
            self._timer = threading.Timer(self._kept_s, self._forget)
            self._timer.daemon = True
            self._timer.start()
        if block is None or not nbytes <= block.size <= nbytes + nbytes // 8:
            block = np.empty(nbytes, np.uint8)
        return lend(block, nbytes, self._keep).view(dtype).reshape(shape)

    def _keep(self, block: Array) -> None:
        self._blocks.append(block)

    def _forget(self) -> None:
        with self._lock:
            self._blocks = deque(maxlen=0)


SPARE = Spare(kept_s=5.0)
