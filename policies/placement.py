"""The backends, and which of them may run a job."""

import math
from collections.abc import Iterator

from policies.capacity import Capacity, Role, Sleep
from policies.host import Host
from policies.job import Job
from policies.leases import Leases
from policies.residency import model_of

# A prompt's tokens, over our estimate of them: for code and most languages, and for dense data.
_USUAL_UNDERCOUNT, _HIGH_UNDERCOUNT = 4 / 3, 2.0


class Placement:
    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        self._open: list[Host] = []  # not draining
        self.has_prefill_pool = False
        self.contexts_differ = False
        self.leases = Leases()

    def set_capacity(self, name: str, capacity: Capacity) -> None:
        (self.hosts.get(name) or self.hosts.setdefault(name, Host(name, capacity, self.leases))).set_capacity(
            capacity
        )
        self._review()

    def remove(self, name: str) -> None:
        del self.hosts[name]
        self._review()

    def _review(self) -> None:
        self._open = [host for host in self.hosts.values() if not host.capacity.draining]
        self.has_prefill_pool = any(host.capacity.role is Role.PREFILL for host in self.hosts.values())
        contexts = [host.capacity.context_tokens for host in self.hosts.values()]
        self.contexts_differ = any(each != contexts[0] for each in contexts)

    def serving(self, lane: str) -> list[Host]:
        """The backends that have the lane's model; all of them if none is known to."""
        if len(self.hosts) == 1:
            return self._open
        having = self._having(lane)
        hosts = _fittest([host for host in having if not host.capacity.draining] if having else self._open)
        if self.has_prefill_pool:
            return [host for host in hosts if host.capacity.role is not Role.PREFILL] or hosts
        return hosts

    def prefillers(self, job: Job) -> list[Host]:
        """The workers fit to read its prompt for another backend. None, if they are all that is left."""
        fit = [host for host in self.having(job) if host.capacity.healthy and not host.capacity.draining]
        fit = [host for host in fit if not host.capacity.sleep]
        if self.contexts_differ:
            fit = _with_room(fit, job)
        pool = [host for host in fit if host.capacity.role is Role.PREFILL]
        if len(pool) == len(fit):
            return []
        return [host for host in pool if host.capacity.transfers_kv and not host.condition.failing]

    def candidates(self, job: Job) -> list[Host]:
        hosts = self.serving(job.lane)
        if job.only_on is not None:
            # What can run nowhere else runs even on a backend that is draining or unwell.
            named = [host for host in self.hosts.values() if host.name in job.only_on]
            hosts = [host for host in hosts if host.name in job.only_on] or _fittest(named) or hosts
        if job.adapter is not None:
            hosts = [host for host in hosts if job.adapter in host.capacity.adapters] or hosts
        return _with_room(hosts, job) if self.contexts_differ else hosts

    def drawbacks(self, job: Job, hosts: list[Host]) -> dict[Host, tuple[bool, bool]]:
        """Whether each may prove too small, and whether it is asleep. Either is risked to spare a wait."""
        roomy = _with_room(hosts, job, _HIGH_UNDERCOUNT) if self.contexts_differ else hosts
        return {host: (host not in roomy, host.capacity.sleep is not Sleep.AWAKE) for host in hosts}

    def having(self, job: Job) -> list[Host]:
        """The backends that have its model or adapter, fit or not; all of them if none is known to."""
        hosts = self._having(job.lane) or list(self.hosts.values())
        return [host for host in hosts if job.adapter in host.capacity.adapters] or hosts

    def _having(self, lane: str) -> list[Host]:
        model = model_of(lane)
        return [
            host
            for host in self.hosts.values()
            if model in host.capacity.models or model in host.capacity.installed
        ]

    def running(self) -> Iterator[Job]:
        for host in self.hosts.values():
            for jobs in host.running.values():
                yield from jobs


def _fittest(hosts: list[Host]) -> list[Host]:
    """With none healthy we still try: the client gets the real cause, and recovery shows at once."""
    hosts = [host for host in hosts if host.capacity.healthy] or hosts
    return [host for host in hosts if host.capacity.sleep is not Sleep.UNTIL_WOKEN] or hosts


def _with_room(hosts: list[Host], job: Job, undercount: float = _USUAL_UNDERCOUNT) -> list[Host]:
    """Those that the prompt should fit, or else the largest. Only an engine's own count may refuse it."""
    rooms = {host: host.max_prompt_tokens(job) for host in hosts}
    # Ollama states a context only once it has loaded the model, and is most likely set up as its peers are.
    on_demand = {host: room for host, room in rooms.items() if host.capacity.per_lane}
    if stated := [room for room in on_demand.values() if room < math.inf]:
        rooms |= {host: max(stated) for host, room in on_demand.items() if room == math.inf}
    largest = max((room for room in rooms.values() if room < math.inf), default=0.0)
    wanted = min(undercount * job.prompt_tokens, max(largest, job.prompt_tokens))
    return [host for host in hosts if rooms[host] >= wanted] or [h for h in hosts if rooms[h] == largest]
