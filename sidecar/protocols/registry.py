"""The APIs that Headway speaks. A path belongs to the first that lists it, so `Unknown` stays last."""

from sidecar.protocols.anthropic import Anthropic
from sidecar.protocols.base import Codec
from sidecar.protocols.llamacpp import LlamaCpp
from sidecar.protocols.ollama import Ollama
from sidecar.protocols.openai import OpenAI
from sidecar.protocols.responses import Responses
from sidecar.protocols.unknown import Unknown

CODECS: tuple[type[Codec], ...] = (OpenAI, Responses, Anthropic, Ollama, LlamaCpp, Unknown)
