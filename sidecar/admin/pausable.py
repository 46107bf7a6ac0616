"""What share of backend time could be paused, and in plain words why the rest could not."""

from collections.abc import Mapping

from sidecar.admin.views import Obstacle, PausableView
from sidecar.protocols.unpausable import Unpausable

_ACCEPT = "To pause them anyway, add `{}` to their class's `pause_despite`."
# Why, and what to do about it if anything can be done.
_EXPLANATIONS = {
    Unpausable.UNCHECKED: (
        "Nothing rules these out, but nothing proves them pausable: a model is checked only when one of its "
        "answers has to make way.",
        "`headway doctor` checks the loaded models.",
    ),
    Unpausable.OFF: ("Pausing is turned off, or the policy never pauses.", "Check `preempt` and `policy`."),
    Unpausable.OPTED_OUT: ("The caller opted out.", "Have it stop sending `X-Headway-Preempt: off`."),
    Unpausable.API: (
        "The route, as with embeddings, or the engine or model cannot carry an answer on. Or the server "
        "would not render the prompt.",
        "If the backend wants a key, give it its `api_key`. `headway doctor` checks the loaded models.",
    ),
    Unpausable.NOT_STREAMED: (
        "The answer was not streamed, and was very short or could not be put together from a stream.",
        "Have the client stream its long answers.",
    ),
    Unpausable.GRAMMAR: (
        "The answer had to follow a schema or call a tool, and no engine can resume a half-finished grammar.",
        "Send such requests unstreamed in the `batch` class, which can be restarted.",
    ),
    Unpausable.CHOICES: ("The request asked for several answers.", "Ask for each in a request of its own."),
    Unpausable.TOOLS: ("The client already had part of a tool call.", ""),
    Unpausable.THINKING: (
        "The engine cannot carry on this model's thinking.",
        "`headway doctor` names the loaded models that this applies to.",
    ),
    Unpausable.SEED: (
        "The request set a seed, and a resumed answer would not be that seed's.",
        _ACCEPT.format("seed"),
    ),
    Unpausable.SAMPLING: (
        "The request set a penalty or a processor that would forget the answer so far.",
        "Leave out `presence_penalty`, `frequency_penalty` and their like where they are not needed.",
    ),
    Unpausable.STOP: (
        "The stop strings were too long to check at each cut, or made vLLM end its frames inside tokens.",
        "Send fewer or shorter ones. On vLLM, any of more than one character rules a pause out.",
    ),
    Unpausable.LOGPROBS: (
        "The request asked for log probabilities, which can differ after a pause.",
        _ACCEPT.format("logprobs"),
    ),
    Unpausable.IMAGES: ("The prompt had images, which would be encoded again.", _ACCEPT.format("images")),
    Unpausable.TEMPLATE: (
        "The model's chat template closes the last turn, so the answer would have started again.",
        "`headway doctor` says how to change the template.",
    ),
    Unpausable.CONTEXT: (
        "The context was nearly full, or the request or its answer was too large to keep.",
        "Give the model a larger context.",
    ),
}


def pausable_view(backend_s: Mapping[Unpausable | None, float]) -> PausableView:
    """From backend time by the reason against pausing, which is None where there was none."""
    total_s = sum(backend_s.values())

    def share(*reasons: Unpausable | None) -> float | None:
        return round(sum(backend_s.get(each, 0) for each in reasons) / total_s, 4) if total_s else None

    reasons = sorted(filter(backend_s.get, Unpausable), key=lambda each: -backend_s[each])
    obstacles: list[Obstacle] = [
        {
            "reason": reason,
            "share": share(reason) or 0.0,
            "why": _EXPLANATIONS[reason][0],
            "advice": _EXPLANATIONS[reason][1],
        }
        for reason in reasons
    ]
    return {
        "backend_s": total_s,
        "pausable_share": share(None),
        "unchecked_share": share(Unpausable.UNCHECKED),
        "unpausable_share": share(*(each for each in reasons if each is not Unpausable.UNCHECKED)),
        "obstacles": obstacles,
    }
