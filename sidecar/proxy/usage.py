"""What a request is charged: the backend's own usage where it gave any, and our estimate where not."""

import math
from dataclasses import dataclass

from policies.config import ClassConfig
from policies.estimates.cost_model import Served
from policies.job import Outcome
from sidecar.proxy.lifecycle import State
from sidecar.proxy.request import Request


@dataclass(slots=True)
class Charge:
    served: Served
    estimated: bool = False
    capped: bool = False


NO_CHARGE = Charge(Served(0, 0, whole=False))


def charge_for(request: Request, outcome: Outcome, now_s: float) -> Charge:
    if request.response.is_an_answer:
        return _metered(request, now_s, whole=outcome is Outcome.COMPLETED)
    if outcome is Outcome.CANCELLED and request.lifecycle.state is State.STARTING:
        return _uncounted(request, request.job.prompt_tokens)
    return NO_CHARGE


def _uncounted(request: Request, prompt_tokens: int) -> Charge:
    """The backend worked, but nothing shows how much it wrote. Only text is sure to obey a token limit."""
    job = request.job
    most = job.length.limit * max(job.answers, 1) if request.route.codec.answers_in_text else math.inf
    return Charge(Served(prompt_tokens, 0, whole=False, uncounted_tokens=(0.0, most)), estimated=True)


def _metered(request: Request, now_s: float, *, whole: bool) -> Charge:
    job, meter, first_token_s = request.job, request.response.meter, request.lifecycle.decoding_since_s
    usage = meter.usage()
    prompt_tokens = usage.prompt_tokens or job.prompt_tokens
    output_tokens = usage.output_tokens if job.answers else usage.output_tokens or 0
    estimated = usage.prompt_tokens is None or output_tokens is None
    if usage.still_running and not output_tokens:
        forecast = job.expected_tokens, job.expected_tokens
        return Charge(Served(prompt_tokens, 0, whole=False, uncounted_tokens=forecast), estimated=True)
    if usage.of_one_answer and job.answers > 1:
        prompt_tokens = max(prompt_tokens, job.prompt_tokens)
        output_tokens = (output_tokens or 0) * job.answers
        return Charge(Served(prompt_tokens, output_tokens, whole=False), estimated=True, capped=usage.capped)
    if output_tokens is None:
        output_tokens = request.response.closed_at_tokens or meter.estimated_tokens(complete=whole) or None
        if request.response.continuation and not whole:  # its progress counts a call that was held back
            output_tokens = max(output_tokens or 0, int(job.progress.tokens)) or None
    if output_tokens is None or not (prompt_tokens or output_tokens):
        return _uncounted(request, prompt_tokens)
    served = Served(prompt_tokens, output_tokens, usage.prefill_s, usage.decode_s, usage.load_s)
    served.cached_tokens, served.called_tool = usage.cached_tokens, usage.called_tool
    served.whole = whole and not request.failovers  # or its tokens say nothing of the last backend's speed
    # The price of a resume is all the wait for its first frame, not only what the engine calls prefill.
    if (
        (served.decode_s is None or job.state.pauses)
        and first_token_s is not None
        and job.state.started_s is not None
    ):
        served.prefill_s, served.decode_s = first_token_s - job.state.started_s, now_s - first_token_s
    # Not every API says when the limit was hit.
    return Charge(served, estimated, usage.capped or output_tokens >= job.length.limit * max(job.answers, 1))


def met_targets(
    targets: ClassConfig, first_token_s: float | None, total_s: float, output_tokens: float
) -> bool:
    """An unstreamed answer shows no first token, so it is allowed the sum of both targets."""
    if first_token_s is None:
        first_token_s = min(total_s, targets.ttft_s) if output_tokens > 1 else total_s
    return targets.is_met(first_token_s, total_s, output_tokens)
