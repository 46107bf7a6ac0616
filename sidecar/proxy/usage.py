"""What an attempt came to: the backend's own usage where it gave any, and our estimate where not."""

import math
from dataclasses import dataclass

from policies.config import ClassConfig
from policies.estimates.cost_model import Served
from policies.job import Job
from sidecar.protocols import Codec
from sidecar.protocols.meter import Meter


@dataclass(slots=True)
class Tally:
    served: Served
    estimated: bool = False
    capped: bool = False


NO_TALLY = Tally(Served(0, 0, whole=False))


def uncounted(job: Job, codec: Codec, prompt_tokens: int) -> Tally:
    """The backend worked, but nothing shows how much it wrote. Only text is sure to obey a token limit."""
    most = job.length.limit * max(job.answers, 1) if codec.answers_in_text else math.inf
    return Tally(Served(prompt_tokens, 0, whole=False, uncounted_tokens=(0.0, most)), estimated=True)


def tally_of(
    meter: Meter,
    job: Job,
    first_token_s: float | None,
    now_s: float,
    counted_tokens: int | None,
    *,
    whole: bool,
) -> Tally:
    usage = meter.usage()
    prompt_tokens = usage.prompt_tokens or job.prompt_tokens
    output_tokens = usage.output_tokens if job.answers else usage.output_tokens or 0
    estimated = usage.prompt_tokens is None or output_tokens is None
    if usage.still_running and not output_tokens:
        forecast = job.expected_tokens, job.expected_tokens
        return Tally(Served(prompt_tokens, 0, whole=False, uncounted_tokens=forecast), estimated=True)
    if usage.of_one_answer and job.answers > 1:
        prompt_tokens, output_tokens = (
            max(prompt_tokens, job.prompt_tokens),
            (output_tokens or 0) * job.answers,
        )
        return Tally(Served(prompt_tokens, output_tokens, whole=False), estimated=True, capped=usage.capped)
    if output_tokens is None:
        output_tokens = counted_tokens or meter.estimated_tokens(complete=whole) or None
    if output_tokens is None or not (prompt_tokens or output_tokens):
        return uncounted(job, meter.codec, prompt_tokens)
    served = Served(prompt_tokens, output_tokens, usage.prefill_s, usage.decode_s, usage.load_s, whole)
    # The price of a resume is all the wait for its first frame, not only what the engine calls prefill.
    if (served.decode_s is None or job.pauses) and first_token_s is not None and job.started_s is not None:
        served.prefill_s, served.decode_s = first_token_s - job.started_s, now_s - first_token_s
    # Not every API says when the limit was hit.
    return Tally(served, estimated, usage.capped or output_tokens >= job.length.limit * max(job.answers, 1))


def met_targets(
    rules: ClassConfig, first_token_s: float | None, total_s: float, output_tokens: float
) -> bool:
    """An unstreamed answer shows no first token, so it is allowed the sum of both targets."""
    if first_token_s is None:
        first_token_s = min(total_s, rules.ttft_s) if output_tokens > 1 else total_s
    return rules.is_met(first_token_s, total_s, output_tokens)
