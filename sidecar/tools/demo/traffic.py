"""Sample traffic: people chatting, agents, a batch flood, and a trial user who asks too often.

Each caller waits for its answers before it asks again, so nothing piles up in front of a slow server.
"""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass, replace

import httpx

from sidecar.config.tenants import TenantSettings
from sidecar.tools.bench.apis import APIS
from sidecar.tools.bench.endpoint import Endpoint
from sidecar.tools.bench.replay import warm_up
from sidecar.tools.bench.workload import Request
from sidecar.tools.demo import prompts
from sidecar.tools.demo.narration import Narrator

_TRIAL_PER_MINUTE = 3
TENANTS = [
    TenantSettings.model_validate(each)
    for each in (
        {"name": "chat", "class": "interactive", "weight": 3},
        {"name": "support", "class": "interactive", "weight": 1},
        {"name": "agent", "class": "agent", "weight": 2},
        {"name": "trial", "class": "standard", "weight": 1, "requests_per_minute": _TRIAL_PER_MINUTE},
        {"name": "reports", "class": "batch", "weight": 1},
    )
]
_LONG_EVERY = 5  # of a person's questions
_AGENT_STEPS = 8
_HEAD_START_S = 0.3  # for the flood, since nothing overtakes at an idle server
_TRIAL_GAP_S = 12.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    people: int
    think_s: float  # on average, between an answer and the next question or step
    agents: int
    step_tokens: int  # by which an agent's prompt grows
    flood_requests: int
    source_tokens: int  # that each of those brings to read
    max_tokens: int  # for long and short alike, so that only the forecast tells them apart
    rests: bool = False  # after each flood, everyone stops for as long as it took


ONE_ENGINE = Load(
    people=4, think_s=3, agents=2, step_tokens=250, flood_requests=10, source_tokens=0, max_tokens=600
)
FLEET = Load(
    people=8, think_s=3, agents=2, step_tokens=700, flood_requests=30, source_tokens=1500, max_tokens=600
)
LAPTOP = Load(
    people=2,
    think_s=4,
    agents=1,
    step_tokens=50,
    flood_requests=4,
    source_tokens=0,
    max_tokens=256,
    rests=True,
)


class Traffic:
    def __init__(self, endpoint: Endpoint, load: Load, narrator: Narrator) -> None:
        self._endpoint, self._load, self._narrator = endpoint, load, narrator
        self._sent: Counter[str] = Counter()
        self._awake = asyncio.Event()

    async def run(self) -> None:
        """Until cancelled. Raises `EndpointError` if the model does not answer."""
        await warm_up(replace(self._endpoint, headers={"x-headway-tenant": "chat"}), [Request(0.0, {})])
        self._awake.set()
        async with self._endpoint.client() as self._client, asyncio.TaskGroup() as group:
            group.create_task(self._flood(random.Random("reports")))
            await asyncio.sleep(_HEAD_START_S)
            for number in range(self._load.people):
                group.create_task(self._chat(number, random.Random(f"person {number}")))
            for number in range(self._load.agents):
                group.create_task(self._work(random.Random(f"agent {number}")))
            group.create_task(self._try_out(random.Random("trial")))

    async def _flood(self, rng: random.Random) -> None:
        load = self._load
        while True:
            self._narrator.say("flood", f"reports sends {load.flood_requests} batch requests at once")
            start_s = time.monotonic()
            batch = [prompts.report(rng, load.source_tokens) for _ in range(load.flood_requests)]
            await asyncio.gather(*(self._ask("reports", messages) for messages in batch))
            rest_s = load.think_s
            if load.rests:
                rest_s = max(rest_s, time.monotonic() - start_s)
                self._narrator.say("rest", f"everyone rests for {rest_s:.0f} s, to spare this machine")
                self._awake.clear()
            await asyncio.sleep(rest_s)
            self._awake.set()

    async def _chat(self, number: int, rng: random.Random) -> None:
        await asyncio.sleep(number * self._load.think_s / self._load.people)
        for turn in itertools.count(number + 1):
            messages = prompts.question(rng, long=turn % _LONG_EVERY == 0)
            await self._ask("support" if number % 2 else "chat", messages)
            await self._think(rng)

    async def _work(self, rng: random.Random) -> None:
        while True:
            for messages in prompts.agent_steps(rng, _AGENT_STEPS, self._load.step_tokens):
                await self._ask("agent", messages)
                await self._think(rng, share=0.1)  # so briefly that its prompt is worth keeping

    async def _try_out(self, rng: random.Random) -> None:
        await self._think(rng)
        burst = [prompts.question(rng, long=False) for _ in range(_TRIAL_PER_MINUTE + 1)]
        await asyncio.gather(*(self._ask("trial", messages) for messages in burst))
        while True:
            await asyncio.sleep(_TRIAL_GAP_S)
            await self._ask("trial", prompts.question(rng, long=False))

    async def _think(self, rng: random.Random, share: float = 1.0) -> None:
        await asyncio.sleep(share * self._load.think_s * rng.uniform(0.5, 1.5))

    async def _ask(self, tenant: str, messages: list[prompts.Message]) -> None:
        await self._awake.wait()
        self._sent[tenant] += 1
        request_id, api = f"{tenant}-{self._sent[tenant]}", APIS[self._endpoint.api]
        body = {"model": self._endpoint.model, "messages": messages, "max_tokens": self._load.max_tokens}
        if self._endpoint.api == "ollama":
            body["think"] = False
        self._narrator.sent(request_id, messages[-1]["content"])
        with contextlib.suppress(httpx.HTTPError):  # the proxy's record says what went wrong
            async with self._client.stream(
                "POST",
                self._endpoint.url_of(api.chat_path),
                json=api.request(body),
                headers={"x-headway-tenant": tenant, "x-request-id": request_id},
            ) as response:
                self._narrator.begun(request_id)
                async for _ in response.aiter_raw():
                    pass
