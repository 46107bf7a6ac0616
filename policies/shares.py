"""Who holds how much of something scarce, and whom to take it from once it has run out.

The queue, the memory for bodies and a port's connections share this rule: nobody is limited while there is
room, and then it is taken from whoever holds most for their weight. A holder may be divided, as a gateway is
into its people. Its parts then compete by the same rule, so more parts never make a larger share.
"""

from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from policies.heap import Heap

Item = TypeVar("Item", bound=Hashable)


class Holder(NamedTuple):
    name: str
    weight: float = 1.0


Holders = tuple[Holder, ...]  # each is a part of the one before


class _Holding(Generic[Item]):
    __slots__ = ("amount", "items", "largest", "parts")

    def __init__(self) -> None:
        self.amount = 0
        self.items: dict[Item, None] = {}  # oldest first
        self.parts: dict[Holder, _Holding[Item]] = {}
        self.largest: Heap[float, Holder] = Heap()

    def newest_first(self) -> Iterator[Item]:
        for holder in self.largest.ascending():
            yield from self.parts[holder].newest_first()
        yield from reversed(self.items)

    def change(self, holders: Holders, amount: int) -> "_Holding[Item]":
        """Returns the innermost part."""
        whole = self
        for holder in holders:
            part = whole.parts.get(holder) or whole.parts.setdefault(holder, _Holding())
            part.amount += amount
            if part.amount:
                whole.largest.push(holder, -part.amount / holder.weight)
            else:
                whole.largest.discard(holder)
                del whole.parts[holder]
            whole = part
        return whole


class Shares(Generic[Item]):
    def __init__(self) -> None:
        self._sums: _Holding[Item] | None = None  # kept only from when room runs out until nothing is held
        self._held: dict[Item, tuple[Holders, int]] = {}

    def __len__(self) -> int:
        return len(self._held)

    def __contains__(self, item: Item) -> bool:
        return item in self._held

    def __iter__(self) -> Iterator[Item]:
        return iter(self._held)

    def put(self, item: Item, holders: Holders, amount: int = 1) -> None:
        """Replaces what the item held. It becomes its holder's newest."""
        self.discard(item)
        if amount:
            self._held[item] = holders, amount
            if self._sums:
                self._sums.change(holders, amount).items[item] = None

    def discard(self, item: Item) -> None:
        if (held := self._held.pop(item, None)) and self._sums:
            del self._sums.change(held[0], -held[1]).items[item]
            if not self._held:
                self._sums = None

    def holders_of(self, item: Item) -> Holders | None:
        held = self._held.get(item)
        return held[0] if held else None

    def victims(self, holders: Holders, amount: int = 1) -> Iterator[Item]:
        """The items of all who hold more than `holders` would with `amount`: the largest's newest first.

        Take no more of them after a change.
        """
        whole = self._summed()
        for holder in holders:
            own = whole.parts.get(holder)
            share = ((own.amount if own else 0) + amount) / holder.weight
            for other in whole.largest.ascending():
                if whole.parts[other].amount / other.weight <= share:
                    break
                yield from whole.parts[other].newest_first()
            if own is None:
                return
            whole = own

    def oldest_of_largest(self) -> Item:
        holding = self._summed()
        while first := holding.largest.first():
            holding = holding.parts[first[1]]
        return next(iter(holding.items))

    def _summed(self) -> _Holding[Item]:
        if self._sums is None:
            self._sums = _Holding()
            for item, (holders, amount) in self._held.items():
                self._sums.change(holders, amount).items[item] = None
        return self._sums
