"""The built-in workload: a made-up team that shares one server."""

import math
import random
from typing import NamedTuple

from policies.job import ServiceClass
from policies.simulation.workload import Request
from sidecar.tools.simulate.forecasts import drawn_forecasts

_SIGMA = 0.9  # of the logarithm of a length


class _Sender(NamedTuple):
    tenant: str
    service_class: ServiceClass
    share: float  # of the requests
    median_prompt_tokens: int
    median_output_tokens: int


_TEAM = (
    _Sender("chat", ServiceClass.INTERACTIVE, 0.4, 150, 200),
    _Sender("agents", ServiceClass.STANDARD, 0.3, 1500, 80),
    _Sender("tools", ServiceClass.STANDARD, 0.1, 400, 300),
    _Sender("nightly", ServiceClass.BATCH, 0.2, 800, 400),
)


def sample_requests(count: int, seed: int) -> list[Request]:
    rng = random.Random(f"sample {seed}")

    def around(median_tokens: int) -> int:
        return math.ceil(median_tokens * rng.lognormvariate(0, _SIGMA))

    senders = rng.choices(_TEAM, [sender.share for sender in _TEAM], k=count)
    answers = [around(sender.median_output_tokens) for sender in senders]
    return [
        Request(
            prompt_tokens=around(sender.median_prompt_tokens),
            output_tokens=tokens,
            length=length,
            tenant=sender.tenant,
            service_class=sender.service_class,
        )
        for sender, tokens, length in zip(senders, answers, drawn_forecasts(answers, seed), strict=True)
    ]
