"""One server: how to reach it, what it is, and whether it is well."""

import asyncio
import dataclasses
import ssl

import httpx

from policies.endpoints.capacity import Capacity, Load, Role, Sleep
from sidecar.config import BackendSettings, ConfigError
from sidecar.config.settings import TimeoutSettings
from sidecar.engines.base import Unhealthy
from sidecar.engines.registry import detect, engine_class
from sidecar.fleet.outlier_detection import OutlierDetector
from sidecar.fleet.timings import FleetTimings
from sidecar.fleet.transport import AnswerTooLarge, BoundedTransport
from sidecar.http.client import Client, describe_failure, is_for_lack_of_files
from sidecar.http.origin import Origin
from sidecar.http.upstream import UpstreamLimits

NOT_REACHED = "has not been reached yet"
_PROBE_TIMEOUT_S = 5.0
_STALL_MEMORY_S = 30.0
_NEVER_FULL_SLOTS = 2**16


class Backend:
    def __init__(
        self,
        name: str,
        settings: BackendSettings,
        timeouts: TimeoutSettings,
        address: str | None = None,
        timings: FleetTimings = FleetTimings(),
    ) -> None:
        self.name = name
        self.timings = timings
        self.address = address  # one of those that the URL's host resolves to
        self.origin = Origin.parse(settings.url)
        self.outlier_detector = OutlierDetector(timings)
        self.answers = 0
        self.load: Load | None = None  # at the latest scrape
        self.metrics_problem: str | None = None
        self.drained = False  # by the admin API
        self.leaving = False  # no source lists it any more
        self.observe_only = False  # it is sent every request at once
        self._fault: str | None = NOT_REACHED
        self.detected = settings.kind != "auto"
        tls = tls_context(name, settings)
        self.client = Client(self.origin, tls, _limits(timeouts), address)
        self.http = httpx.AsyncClient(
            base_url=settings.url,
            transport=BoundedTransport(verify=tls or False),
            timeout=_PROBE_TIMEOUT_S,
            trust_env=False,
        )
        if address:
            self.http.event_hooks = {"request": [self._send_to_address]}
        self._stalled_until_s = 0.0
        self.engine = engine_class(settings.kind)(self.http, None)
        self.configure(settings, timeouts)

    @property
    def problem(self) -> str | None:
        """Why it should get no request. Continues "the backend ..."."""
        return self._fault or self.outlier_detector.ejection

    @property
    def is_up(self) -> bool:
        """It answers, though it may be ejected."""
        return self._fault is None

    @property
    def can_answer(self) -> bool:
        """It is healthy, and would not hold a request until somebody woke it."""
        return self.problem is None and self.engine.sleep is not Sleep.UNTIL_WOKEN

    @property
    def draining(self) -> bool:
        return self.drained or self.leaving

    @property
    def only_prefills(self) -> bool:
        return self.settings.role is Role.PREFILL

    def role_problem(self) -> str | None:
        """Continues "the backend ..."."""
        if self.settings.role is Role.BOTH or not self.detected or self.engine.transfers_kv:
            return None
        result = "answers only when no other is well" if self.only_prefills else "reads every prompt itself"
        return f"has role {self.settings.role}, but is {self.engine.kind}, not vLLM, so it {result}"

    def log_fields(self) -> dict[str, str]:
        fields = {"backend": self.name, "url": self.settings.url}
        return fields | {"address": self.address} if self.address else fields

    def configure(self, settings: BackendSettings, timeouts: TimeoutSettings) -> None:
        """Applies the settings that can change while it is in use."""
        self.settings = settings
        self.client.limits = _limits(timeouts)
        self._slots = self.engine.fixed_slots = None if settings.slots == "auto" else settings.slots
        self.authorization = (
            f"Bearer {settings.api_key.get_secret_value()}".encode() if settings.api_key else b""
        )
        self.http.headers = httpx.Headers({"User-Agent": "headway"})
        if self.authorization:
            self.http.headers["Authorization"] = self.authorization.decode()

    def capacity(self) -> Capacity:
        capacity = self.engine.capacity()
        if not self.detected:  # its models stay its own, or another would be asked to answer for them
            models = capacity.models | capacity.installed
            capacity = Capacity(self._slots or 1, models=models, adapters=capacity.adapters)
        return dataclasses.replace(
            capacity, role=self.settings.role, healthy=self.problem is None, draining=self.draining
        )

    def offered_capacity(self) -> Capacity:
        """What the scheduler is told. To observe only, it hears of nothing that a request could wait for."""
        capacity = self.capacity()
        if not self.observe_only:
            return capacity
        return Capacity(
            _NEVER_FULL_SLOTS,
            models=capacity.models | capacity.installed,
            adapters=capacity.adapters,
            context_tokens=capacity.context_tokens,
            reserves_limit=capacity.reserves_limit,
            role=capacity.role,
            sleep=capacity.sleep,
            healthy=capacity.healthy,
            draining=capacity.draining,
        )

    async def check(self) -> None:
        """Probes the server and sets `problem`."""
        try:
            try:
                await self._probe()
            except (httpx.RemoteProtocolError, httpx.ReadError):  # perhaps only an idle connection
                await self._probe()
        except (Unhealthy, AnswerTooLarge) as error:
            self.failed(str(error))
        except httpx.TimeoutException:
            self._fault = f"did not answer a probe within {_PROBE_TIMEOUT_S:g} s"
        except httpx.HTTPError as error:
            if not is_for_lack_of_files(error):
                self.failed(f"is unreachable ({describe_failure(error)})")
        else:
            if asyncio.get_running_loop().time() >= self._stalled_until_s:
                self._fault = None

    def failed(self, problem: str) -> None:
        self._fault = problem
        self.engine.forget()
        self.detected = self.settings.kind != "auto"

    def stalled(self, problem: str) -> None:
        """A server can answer probes while its model hangs, so for a while only an answer clears this."""
        self._fault = problem
        self._stalled_until_s = asyncio.get_running_loop().time() + _STALL_MEMORY_S

    def answered(self) -> None:
        self._stalled_until_s = 0.0

    async def close(self) -> None:
        self.client.close()
        await self.http.aclose()

    async def _probe(self) -> None:
        if self.detected:
            await self.engine.refresh()
            return
        engine = await detect(self.http, self._slots)
        await engine.refresh()
        engine.fixed_slots = self._slots  # a reload may have come meanwhile
        self.engine, self.detected = engine, True

    async def _send_to_address(self, request: httpx.Request) -> None:
        """`Host` has been set by now, and keeps the name."""
        request.url = request.url.copy_with(host=self.address)
        request.extensions["sni_hostname"] = self.origin.host


def _limits(timeouts: TimeoutSettings) -> UpstreamLimits:
    return UpstreamLimits(timeouts.connect_s, timeouts.response_s, timeouts.stall_s, timeouts.answer_s)


def tls_context(name: str, settings: BackendSettings) -> ssl.SSLContext | None:
    if not Origin.parse(settings.url).tls:
        return None
    try:
        return ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise ConfigError(f"{name}: cannot use ca_file {settings.ca_file}: {error.strerror}") from None
