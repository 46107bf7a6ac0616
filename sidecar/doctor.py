"""Looks over a set-up without changing it, and says what to change."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

import httpx
import psutil

from predictor import BundleError, load_predictor
from sidecar.backends.backend import Backend
from sidecar.backends.engine import UNKNOWN_SLOTS
from sidecar.backends.ollama import Ollama
from sidecar.config import Settings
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
    findings = []
    for name, each in settings.named_backends().items():
        async with contextlib.aclosing(_examine_backend(Backend(name, each, settings.timeouts))) as found:
            findings += [finding async for finding in found]
    return [
        *findings,
        *await _examine_ports(settings),
        *_examine_predictor(settings),
        _examine_state(settings),
    ]


async def _examine_backend(backend: Backend) -> AsyncGenerator[Finding, None]:
    try:
        await backend.check()
        name, url, engine = backend.name, backend.settings.url, backend.engine
        if backend.problem:
            yield Finding(Level.PROBLEM, name, f"{url} {backend.problem}", "Start it, or pass --backend URL.")
            return
        yield Finding(Level.OK, name, " ".join(filter(None, (engine.kind, engine.version, "at", url))))
        yield _slots(backend)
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
    reachable = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
    with contextlib.suppress(httpx.HTTPError, ValueError, TypeError):
        async with httpx.AsyncClient(timeout=1, trust_env=False) as http:
            return "id" in (await http.get(f"http://{reachable}{INSTANCE_PATH}")).json()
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
