"""Whether a backend's answers can be paused, and if not, how to make them so."""

import asyncio
import contextlib

import httpx
from prometheus_client.parser import text_string_to_metric_families

from sidecar.config import Settings
from sidecar.engines.resumption import CONTEXT_MARGIN_TOKENS, find_resumption
from sidecar.fleet.backend import Backend
from sidecar.protocols import codec_of
from sidecar.protocols.continuations.words import Words
from sidecar.protocols.unpausable import Unpausable
from sidecar.tools.doctor.finding import Finding, Level
from sidecar.tools.doctor.proxy import get_local

_PATIENCE_S = 5.0


async def examine_pausing(backend: Backend, lost_s: dict[str, float]) -> list[Finding]:
    engine = backend.engine
    if not engine.resumed_paths:
        return []
    models = engine.models_in_memory()  # rendering would wake the server, or load a model and evict another
    findings = [finding for model in models if (finding := await _template(backend, model))]
    if context_s := lost_s.get(Unpausable.CONTEXT):
        found = f"answers that took {context_s:.0f} s could not be paused: their context was nearly full"
        findings.append(Finding(Level.WARNING, f"{backend.name} pausing", found, engine.context_advice))
    return findings


async def _template(backend: Backend, model: str) -> Finding | None:
    engine, subject = backend.engine, f"{backend.name} pausing"
    sample = engine.sample_chat(model)
    continuation = codec_of(sample.path).continuation(sample.path)
    assert continuation
    try:
        async with asyncio.timeout(_PATIENCE_S):
            unpausable = await find_resumption(engine, sample, continuation, Words(text="Once upon a time"))
    except (httpx.HTTPError, TimeoutError):
        return None
    what = model or "its model"
    if unpausable is Unpausable.CONTEXT:
        return Finding(
            Level.WARNING, subject, f"{what} has too little context to be paused", engine.context_advice
        )
    if unpausable is Unpausable.API:
        found = f"{what} is never paused: the server would not render a chat prompt for it"
        advice = "If it is a chat model, give the backend its api_key, or update the server."
        return Finding(Level.WARNING, subject, found, advice)
    if isinstance(unpausable, Unpausable):
        found = f"{what} is never paused: its template closes the last turn"
        return Finding(Level.WARNING, subject, found, engine.template_advice)
    return Finding(
        Level.OK, subject, f"{what} can be paused while {CONTEXT_MARGIN_TOKENS} tokens of context are free"
    )


async def unpausable_seconds(settings: Settings) -> dict[str, float]:
    """By reason, from the metrics of a Headway that is running with these settings."""
    with contextlib.suppress(httpx.HTTPError, ValueError):
        families = text_string_to_metric_families((await get_local(settings.admin_listen, "/metrics")).text)
        samples = (sample for family in families for sample in family.samples)
        return {
            each.labels["pausable"]: each.value
            for each in samples
            if each.name == "headway_backend_seconds_total"
        }
    return {}
