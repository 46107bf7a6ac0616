"""Which backends have a context large enough for a prompt."""

import math

from policies.endpoints.endpoint import Endpoint
from policies.job import Job

# A prompt's tokens, over our estimate of them: for code and most languages, and for dense data.
_USUAL_UNDERCOUNT, HIGH_UNDERCOUNT = 4 / 3, 2.0


def with_room(endpoints: list[Endpoint], job: Job, undercount: float = _USUAL_UNDERCOUNT) -> list[Endpoint]:
    """Those that the prompt should fit, or else the largest. Only an engine's own count may refuse it."""
    rooms = {endpoint: _max_prompt_tokens(endpoint, job) for endpoint in endpoints}
    # Ollama states a context only once it has loaded the model, and is most likely set up as its peers are.
    on_demand = {endpoint: room for endpoint, room in rooms.items() if endpoint.capacity.per_model}
    if stated := [room for room in on_demand.values() if room < math.inf]:
        rooms |= {endpoint: max(stated) for endpoint, room in on_demand.items() if room == math.inf}
    largest = max((room for room in rooms.values() if room < math.inf), default=0.0)
    wanted = min(undercount * job.prompt_tokens, max(largest, job.prompt_tokens))
    roomy = [each for each in endpoints if rooms[each] >= wanted]
    return roomy or [each for each in endpoints if rooms[each] == largest]


def _max_prompt_tokens(endpoint: Endpoint, job: Job) -> float:
    """What its context leaves beside the job's answer. Infinite where the context is not known."""
    model, variant = job.queue_key
    context_tokens, loaded = endpoint.capacity.context_tokens.get(model), endpoint.residency.loaded
    # What Ollama reports is the context of whichever variant it has loaded.
    if not context_tokens or variant or any(each.variant and each.model == model for each in loaded):
        return math.inf
    reserved = endpoint.capacity.reserves_limit and job.length.limit < math.inf
    return context_tokens - (job.length.limit if reserved else job.length.mean) * bool(job.answers)
