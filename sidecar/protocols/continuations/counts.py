"""Token counts across a cut. To a resumed attempt, the `earlier_tokens` of the answer are prompt."""

from sidecar.protocols.reading import Json, positive_count, section


def with_lower_limits(values: Json, earlier_tokens: int, *fields: str) -> Json:
    """Never zero, which means no limit to Ollama."""
    limits = {field: limit for field in fields if (limit := positive_count(values.get(field)))}
    return values | {field: max(limit - earlier_tokens, 1) for field, limit in limits.items()}


def move_tokens(counts: Json, earlier_tokens: int, output_field: str, *prompt_fields: str) -> None:
    """From the prompt, whose parts are listed last first, to the output."""
    fields = [field for field in prompt_fields if isinstance(counts.get(field), int)]
    is_placeholder = fields and not any(map(counts.get, (output_field, *fields)))
    if isinstance(counts.get(output_field), int) and not is_placeholder:
        counts[output_field] += earlier_tokens
        for field in fields:
            moved = min(counts[field], earlier_tokens)
            counts[field] -= moved
            earlier_tokens -= moved


def mend_usage(usage: Json, earlier_tokens: int, output_field: str, prompt_field: str) -> None:
    """For OpenAI's APIs, which say how much of the prompt was cached."""
    move_tokens(usage, earlier_tokens, output_field, prompt_field)
    details, prompt_tokens = section(usage, f"{prompt_field}_details"), usage.get(prompt_field)
    if isinstance(details.get("cached_tokens"), int) and isinstance(prompt_tokens, int):
        details["cached_tokens"] = min(details["cached_tokens"], prompt_tokens)


def mend_timings(timings: Json, earlier_tokens: int, earlier_decode_s: float) -> None:
    """llama.cpp's own counts."""
    move_tokens(timings, earlier_tokens, "predicted_n", "prompt_n", "cache_n")
    if isinstance(timings.get("predicted_ms"), int | float):
        timings["predicted_ms"] += earlier_decode_s * 1000
