"""A new API takes one class and one line."""

import runpy

from sidecar.protocols import Codec, Ending, Purpose, Usage, registry


class Cohere(Codec):
    name = "cohere"
    generating_paths = "/cohere/v2/chat /cohere/v3/chat"

    def usage(self, sample):
        return Usage()

    def ending(self, last_frames):
        return Ending.COMPLETE

    def error(self, status, message):
        return {"message": message}


def test_a_listed_codec_has_its_paths_even_those_that_were_unknowns(monkeypatch):
    monkeypatch.setattr(registry, "CODECS", (*registry.CODECS[:-1], Cohere, registry.CODECS[-1]))
    route_of = runpy.run_path(registry.__file__.replace("registry.py", "routes.py"))["route_of"]
    for path in Cohere.generating_paths.split():
        route = route_of(b"POST", path)
        assert (route.codec.name, route.purpose.name, route.for_tenants) == (
            "cohere",
            Purpose.WORK.name,
            True,
        )
        assert route.codec.read({"model": "m", "messages": []}).prompt.model == "m"
