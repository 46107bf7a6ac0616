"""A scripted Ollama with slots, and a proxy that has to find them."""

from policies.queue_key import QueueKey
from sidecar.fleet.timings import FleetTimings
from tests.support.backend import NDJSON
from tests.support.proxy import chat, running_proxy

MODEL = QueueKey("m:latest")
TOKEN = b'{"message":{"content":"x"},"done":false}\n'
PATIENT = FleetTimings(healthy_probe_s=0.02, slot_probe_s=600)


class Ollama:
    """A handler with `slots`. An answer holds its slot until `finish` ends it."""

    def __init__(self, slots):
        self.slots, self.running, self.waiting, self.probes = slots, [], [], []

    async def __call__(self, call):
        if call.target != "/api/generate":
            self.waiting.append(call)
            self._admit()
            return
        self.probes.append(call)
        if len(self.running) < self.slots:
            call.reply()

    def finish(self):
        call = self.running.pop(0)
        call.end() if call.json["stream"] else call.reply({"done": True})
        self._admit()

    def _admit(self):
        while self.waiting and len(self.running) < self.slots:
            self.running.append(call := self.waiting.pop(0))
            if call.json["stream"]:
                call.start(NDJSON)
                if not call.json.get("tools"):  # it writes a call in silence
                    call.send(TOKEN)


def ask(text, stream):
    """With a seed it is never paused, and so reaches the engine unstreamed if it was sent so."""
    return chat(text, stream=stream, **({} if stream else {"options": {"seed": 1}}))


def proxy_for(backend, timings=PATIENT, learning=True):
    return running_proxy(backend, slots="auto", learning=learning, fleet_timings=timings)


def slots(proxy):
    return proxy.scheduler.backend("backend-1").slots(MODEL)
