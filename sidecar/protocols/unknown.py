"""Any other route: those of one engine alone, audio, images, and what we have never heard of."""

from sidecar.protocols.base import Ending
from sidecar.protocols.openai import OpenAI
from sidecar.protocols.reading import Json


class Unknown(OpenAI):
    """We cannot tell how its streams should end, or whether running it twice is safe."""

    name = "unknown"
    generating_paths = """
        /generate /inference/v1/generate /invocations /generative_scoring /v1/decisions /v1/systemone
        /v1/chat/completions/batch /cohere/v2/chat /v1/responses/compact /v1/moderations
        /v1/images/generations /sdapi/v1/txt2img /sdapi/v1/img2img
    """
    form_paths = """
        /v1/audio/transcriptions /audio/transcriptions /v1/audio/translations /v1/audio/speech /audio/speech
        /tts /v1/images/edits
    """
    cheap_paths = """
        /tokenize /detokenize /v1/tokenize /v1/detokenize /apply-template /cohere/v2/chat/render
        /parse_function_call /separate_reasoning
    """
    answers_in_text = False

    def has_an_effect(self, body: Json) -> bool:
        return True

    def answers_in_sse(self, body: Json) -> bool:
        return False

    def ending(self, last_frames: bytes) -> Ending:
        ending = super().ending(last_frames)
        return Ending.UNMARKED if ending is Ending.MISSING else ending
