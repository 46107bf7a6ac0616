"""Forecasts together the requests that arrive in one turn of the event loop."""

import asyncio
from collections.abc import Callable

from predictor import Prompt
from sidecar.forecasting.forecaster import Forecaster
from sidecar.record import Estimate

_MAX_BATCH = 64  # so that a thousand arrivals do not hold the loop in one piece


class ForecastBatcher:
    def __init__(self, forecaster: Forecaster) -> None:
        self._forecaster = forecaster
        self._requests: list[tuple[Prompt, str]] = []
        self._takers: list[Callable[[Estimate | None], object]] = []
        self._in_turn = False

    async def estimate(self, prompt: Prompt, tenant: str) -> Estimate | None:
        """A turn's first is forecast at once, so a lone request never waits. The rest wait for its end."""
        if not self._in_turn:
            self._begin_turn()
            return self._forecaster.estimate(prompt, tenant)
        answer: asyncio.Future[Estimate | None] = asyncio.get_running_loop().create_future()
        self.later(
            prompt, tenant, lambda estimate: None if answer.cancelled() else answer.set_result(estimate)
        )
        return await answer

    def later(self, prompt: Prompt, tenant: str, take: Callable[[Estimate | None], object]) -> None:
        """`take` is called by the end of the turn."""
        if len(self._requests) == _MAX_BATCH:
            self.finish()
        self._requests.append((prompt, tenant))
        self._takers.append(take)
        if not self._in_turn:
            self._begin_turn()

    def finish(self) -> None:
        """Makes now the forecasts that have been put off."""
        if self._requests:
            requests, takers, self._requests, self._takers = self._requests, self._takers, [], []
            for take, estimate in zip(takers, self._forecaster.estimate_many(requests), strict=True):
                take(estimate)

    def _begin_turn(self) -> None:
        self._in_turn = True
        asyncio.get_running_loop().call_soon(self._end_turn)

    def _end_turn(self) -> None:
        self._in_turn = False
        self.finish()
