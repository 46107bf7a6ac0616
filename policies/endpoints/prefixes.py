"""Which prompt prefixes a backend is likely to have cached, going by what it was sent."""

import bisect
from collections import OrderedDict

from policies.job import Job

_DEFAULT_TOKENS = 2**18
_MAX_BLOCKS = 2**15


class PrefixIndex:
    """Forgets as an engine does: the prefix used longest ago, from its end."""

    def __init__(self) -> None:
        self.max_tokens: int | None = None
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, job: Job) -> int:
        blocks = self._blocks
        if not job.blocks or job.blocks[0] not in blocks:
            return 0
        count = len(job.blocks)
        if job.blocks[-1] not in blocks:
            count = bisect.bisect_left(job.blocks, True, key=lambda block: block not in blocks)
        return int(min(count * job.block_tokens, job.prompt_tokens))

    def use(self, job: Job) -> None:
        if not job.blocks:
            return
        blocks, count = self._blocks, len(self._blocks)
        for block in reversed(job.blocks):
            blocks[block] = None
            blocks.move_to_end(block)
        if len(blocks) == count:
            return
        room = min(int((self.max_tokens or _DEFAULT_TOKENS) / max(job.block_tokens, 1)), _MAX_BLOCKS)
        for _ in range(len(blocks) - room):
            blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()
