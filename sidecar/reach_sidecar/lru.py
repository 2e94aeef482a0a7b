from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Lru(Generic[K, V]):
    """A map whose total weight stays within `capacity`. What was used longest ago goes first."""

    def __init__(self, capacity: int) -> None:
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._room = capacity

    def get(self, key: K) -> V | None:
        found = self._items.get(key)
        if found is None:
            return None
        self._items.move_to_end(key)
        return found[0]

    def put(self, key: K, value: V, weight: int = 1) -> V:
        self.pop(key)
        self._items[key] = (value, weight)
        self._room -= weight
        while self._room < 0:
            self._room += self._items.popitem(last=False)[1][1]
        return value

    def pop(self, key: K) -> V | None:
        found = self._items.pop(key, None)
        if found is None:
            return None
        self._room += found[1]
        return found[0]

    def items(self) -> Iterable[tuple[K, V]]:
        return [(key, value) for key, (value, _) in self._items.items()]

    def __len__(self) -> int:
        return len(self._items)
