"""Looks over a set-up without changing it, and says what to change."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from predictor import BundleError, load_predictor
from sidecar.backends.backend import Backend
from sidecar.backends.engine import UNKNOWN_SLOTS
from sidecar.backends.ollama import Ollama
from sidecar.backends.resuming import CONTEXT_MARGIN_TOKENS, resume_barrier
from sidecar.config import Settings
from sidecar.dialects import Json
from sidecar.dialects.barriers import Barrier
from sidecar.dialects.openai_splice import OpenAISplice
from sidecar.http.client import describe_failure
from sidecar.http.origin import is_loopback, listen_on, split_address
from sidecar.learning.store import Store, StoreError
from sidecar.relay.handler import INSTANCE_PATH


class Level(StrEnum):
    OK = auto()
    WARNING = auto()
    PROBLEM = auto()


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    subject: str
    found: str
    change: str = ""


async def examine(settings: Settings) -> list[Finding]:
    findings, lost_s = [], await _unpausable_seconds(settings)
    for name, each in settings.named_backends().items():
        backend = Backend(name, each, settings.timeouts)
        async with contextlib.aclosing(
            _examine_backend(backend, lost_s, checks_pausing=settings.preempt == "auto")
        ) as found:
            findings += [finding async for finding in found]
    return [
        *findings,
        *await _examine_ports(settings),
        *_examine_predictor(settings),
        _examine_state(settings),
    ]


async def _examine_backend(
    backend: Backend, lost_s: dict[str, float], *, checks_pausing: bool
) -> AsyncGenerator[Finding, None]:
    try:
        await backend.check()
        name, url, engine = backend.name, backend.settings.url, backend.engine
        if backend.problem:
            yield Finding(Level.PROBLEM, name, f"{url} {backend.problem}", "Start it, or pass --backend URL.")
            return
        yield Finding(Level.OK, name, " ".join(filter(None, (engine.kind, engine.version, "at", url))))
        yield _slots(backend)
        if checks_pausing and engine.resumes:
            # Rendering loads a model, and would evict another; so only those that are loaded.
            for model in sorted(engine.loaded) if isinstance(engine, Ollama) else [""]:
                if finding := await _template(backend, model):
                    yield finding
            if context_s := lost_s.get(Barrier.CONTEXT):
                found = (
                    f"answers that took {context_s:.0f} s could not be paused: their context was nearly full"
                )
                yield Finding(Level.WARNING, f"{name} pausing", found, engine.context_advice)
        if isinstance(engine, Ollama) and not engine.installed:
            yield Finding(Level.WARNING, f"{name} models", "none installed", "Run `ollama pull MODEL`.")
        if is_loopback(backend.origin.host) and (address := _network_listener(backend.origin.port)):
            found = f"it listens on {address}, so other machines and containers can bypass the queue"
            change = "Bind it to 127.0.0.1, and give Headway its address with --listen."
            yield Finding(Level.WARNING, f"{name} bypass", found, change)
    finally:
        await backend.close()


def _slots(backend: Backend) -> Finding:
    engine, subject = backend.engine, f"{backend.name} slots"
    if engine.fixed_slots:
        return Finding(Level.OK, subject, f"{engine.fixed_slots}, as configured")
    if isinstance(engine, Ollama):
        return Finding(Level.OK, subject, "found for each model once its requests queue")
    if engine.known_slots() == UNKNOWN_SLOTS:
        found = f"not reported, so requests queue only past {UNKNOWN_SLOTS} at once"
        return Finding(Level.WARNING, subject, found, "Pass --slots N, the number that it runs at once.")
    return Finding(Level.OK, subject, f"{engine.known_slots()}, as it reports")


async def _template(backend: Backend, model: str) -> Finding | None:
    engine, subject, splice = backend.engine, f"{backend.name} pausing", OpenAISplice()
    body: Json = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
    splice.text = "Once upon a time"
    if isinstance(engine, Ollama):
        body["options"] = engine.loaded_options(model)
    try:
        barrier = await resume_barrier(engine, "/api/chat" if model else "/v1/chat/completions", body, splice)
    except httpx.HTTPError:
        return None
    what = model or "its model"
    if barrier is Barrier.CONTEXT:
        return Finding(
            Level.WARNING, subject, f"{what} has too little context to be paused", engine.context_advice
        )
    if barrier:
        found = f"{what} is never paused: its template closes the last turn, or it does not chat"
        return Finding(Level.WARNING, subject, found, engine.template_advice)
    return Finding(
        Level.OK, subject, f"{what} can be paused while {CONTEXT_MARGIN_TOKENS} tokens of context are free"
    )


async def _unpausable_seconds(settings: Settings) -> dict[str, float]:
    """By reason, from the metrics of a Headway that is running with these settings."""
    with contextlib.suppress(httpx.HTTPError, ValueError):
        families = text_string_to_metric_families((await _get(settings.admin_listen, "/metrics")).text)
        samples = (sample for family in families for sample in family.samples)
        return {
            each.labels["pausable"]: each.value
            for each in samples
            if each.name == "headway_backend_seconds_total"
        }
    return {}


async def _get(address: str, path: str) -> httpx.Response:
    reachable = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
    async with httpx.AsyncClient(timeout=1, trust_env=False) as http:
        return await http.get(f"http://{reachable}{path}")


def _network_listener(port: int) -> str | None:
    """An address off loopback on which this machine listens at `port`."""
    with contextlib.suppress(psutil.AccessDenied):
        for each in psutil.net_connections("tcp"):
            local = each.laddr
            if (
                each.status == psutil.CONN_LISTEN
                and local
                and local.port == port
                and not is_loopback(local.ip)
            ):
                return local.ip
    return None


async def _examine_ports(settings: Settings) -> list[Finding]:
    if await _headway_runs_at(settings.listen):
        return [Finding(Level.OK, "listen", f"Headway is running on {settings.listen}")]
    findings = []
    for flag, address in (("listen", settings.listen), ("admin-listen", settings.admin_listen)):
        try:
            listen_on(address).close()
        except OSError as error:
            found = f"{address}: {describe_failure(error)}"
            findings.append(Finding(Level.PROBLEM, flag, found, f"Free it, or change --{flag}."))
        else:
            findings.append(Finding(Level.OK, flag, f"{address} is free"))
    if not settings.admin_token and not is_loopback(split_address(settings.admin_listen)[0]):
        found = "the admin port is off loopback, so its API is closed"
        findings.append(Finding(Level.WARNING, "admin API", found, "Set HEADWAY_ADMIN_TOKEN."))
    return findings


async def _headway_runs_at(address: str) -> bool:
    with contextlib.suppress(httpx.HTTPError, ValueError, TypeError):
        return "id" in (await _get(address, INSTANCE_PATH)).json()
    return False


def _examine_state(settings: Settings) -> Finding:
    store = Store(settings.state_directory())
    try:
        store.check(for_writing=settings.learning)
    except StoreError as error:
        return Finding(Level.WARNING, "state", str(error), "Pass --state-dir DIR, to keep what is learned.")
    return Finding(
        Level.OK, "state", f"{store.directory}; learning is {'on' if settings.learning else 'off'}"
    )


def _examine_predictor(settings: Settings) -> Iterator[Finding]:
    if settings.predictor:
        yield Finding(Level.OK, "predictor", f"{settings.predictor}, your own")
        return
    try:
        load_predictor(settings.model)
    except (BundleError, ImportError) as error:
        yield Finding(Level.PROBLEM, "predictor", str(error), "Check --model, or install Headway again.")
    else:
        yield Finding(Level.OK, "predictor", f"{settings.model or 'the bundled model'} loads")
