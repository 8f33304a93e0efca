"""A cache that keeps the entries used most recently."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    def __init__(self, size: int, evicted: Callable[[V], object] = id) -> None:
        self._size = size
        self._evicted = evicted
        self.entries: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K, make: Callable[[], V]) -> V:
        if key in self.entries:
            self.entries.move_to_end(key)
        else:
            self.entries[key] = make()
            if len(self.entries) > self._size:
                self._evicted(self.entries.popitem(last=False)[1])
        return self.entries[key]
