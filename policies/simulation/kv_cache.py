"""A batching engine's KV memory, counted in tokens.

Only hashed prompt blocks are tracked one by one. They are shared and reference counted. Whatever is freed
joins one queue and keeps its contents until the room is needed, so unhashed tokens age the cache too.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class KvCache:
    def __init__(self, tokens: int) -> None:
        self.free_tokens = tokens  # held by no sequence
        self._blank_tokens = tokens  # free, and not in `_freed`
        self._holders: dict[Hashable, int] = {}
        self._freed: OrderedDict[Hashable, int] = OrderedDict()  # sizes, the next to be overwritten first

    def held_blocks(self, blocks: Sequence[Hashable]) -> int:
        """How many leading blocks some sequence holds, and another could share at no cost."""
        for count, block in enumerate(blocks):
            if block not in self._holders:
                return count
        return len(blocks)

    def wait_reason(self, blocks: Sequence[Hashable], block_tokens: int) -> int:
        """Returns how many leading blocks were there already. The caller has checked that there is room."""
        holders, freed = self._holders, self._freed
        found = missing = 0
        for block in blocks:
            count = holders.get(block, 0)
            holders[block] = count + 1
            if not count:
                if block in freed:
                    self.free_tokens -= freed.pop(block)
                else:
                    missing += 1
            if not missing:
                found += 1
        self.take(missing * block_tokens)
        return found

    def take(self, tokens: int) -> None:
        """Room for tokens that have no hash."""
        self.free_tokens -= tokens
        self._blank_tokens -= tokens
        while self._blank_tokens < 0:
            self._blank_tokens += self._freed.popitem(last=False)[1]

    def release(self, blocks: Sequence[Hashable], block_tokens: int, computed: int, unhashed: int) -> None:
        """Free a sequence, tail first. Only its first `computed` blocks are worth keeping."""
        if unhashed:
            self.free_tokens += unhashed
            self._freed[object()] = unhashed
        for index in reversed(range(len(blocks))):
            block = blocks[index]
            if others := self._holders.pop(block) - 1:
                self._holders[block] = others
                continue
            self.free_tokens += block_tokens
            if index < computed:
                self._freed[block] = block_tokens
            else:
                self._blank_tokens += block_tokens
