"""Agents before the real proxy, whose backend's cache has room for two of their prompts."""

import re
from dataclasses import replace

from policies import events
from tests.support.proxy import eventually

HELD = re.compile(
    r"It is held, since its 10,\d{3} tokens do not fit in the cache beside the active runs' prompts"
)
CALL = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}


class Agents:
    def __init__(self, proxy, backend):
        self.proxy, self._backend, self._turns = proxy, backend, {}
        (member,) = proxy.fleet.backends.values()
        stated = member.capacity
        member.capacity = lambda: replace(stated(), kv_tokens=25_000)
        proxy.headway.dispatcher.send(events.SetCapacity(member.name, member.capacity()))

    def send(self, name, tenant=None):
        turns = self._turns.setdefault(name, [{"role": "user", "content": f"{name * 3} " * 10_000}])
        headers = {"X-Headway-Tenant": tenant or name, "X-Request-Id": f"{name}-{len(turns) // 2 + 1}"}
        self.proxy.post({"model": "m", "messages": list(turns)}, headers=headers)
        turns += [{"role": "assistant", "content": "Reading."}, {"role": "user", "content": str(len(turns))}]

    async def start(self, name):
        self.send(name)
        return await self._backend.next_call()

    async def answer(self, call, cached_tokens=0):
        settled = len(self.proxy.records)
        choice = {"message": {"content": None, "tool_calls": [CALL]}, "finish_reason": "tool_calls"}
        usage = {"prompt_tokens": 10_000, "completion_tokens": 4}
        # A stated slow prefill makes a claim worth keeping, however fast the test runs.
        timings = {"cache_n": cached_tokens, "prompt_n": 10_000 - cached_tokens}
        timings |= {"prompt_ms": 100_000, "predicted_ms": 100}
        call.reply({"choices": [choice], "usage": usage, "timings": timings})
        return await self.proxy.record(settled)

    async def hold_a_third(self, tenant="c"):
        """Returns the calls of the second steps of runs 1 and 2, for which run 3 is held."""
        for name in "ab":
            await self.answer(await self.start(name))
        calls = [await self.start(name) for name in "ab"]
        self.send("c", tenant)
        await eventually(lambda: self.proxy.scheduler.waiting_count)
        return calls
