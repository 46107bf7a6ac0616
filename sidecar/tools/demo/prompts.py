"""What the demo's tenants ask."""

import random
from collections.abc import Iterator

Message = dict[str, str]

_TOPICS = (
    *("the history of railways", "baking bread", "wind power", "why we sleep", "SQL joins", "coral reefs"),
    *("compound interest", "the printing press", "bicycle gears", "volcanoes", "public libraries", "tides"),
    *("beekeeping", "garbage collection", "the Silk Road", "heat pumps", "chess openings", "vaccines"),
)
_COUNTRIES = ("Norway", "Peru", "Kenya", "Vietnam", "Canada", "Portugal", "Mongolia", "Ghana", "Chile")
_QUICK = (
    "What is the capital of {country}?",
    "Is {country} north of the equator? Answer yes or no.",
    "What is {number} times 12?",
    'Translate "the train leaves at {number} minutes past six" into Spanish.',
    "Sum up {topic} in one sentence.",
    "Suggest a title for a talk on {topic}.",
    "Write a haiku about {topic}.",
)
_LONG = (
    "Explain {topic} to a beginner.",
    "Describe a week's holiday in {country}.",
    "List {number} facts about {topic}.",
    "Write an essay on {topic}.",
)
_REPORTS = (
    "Write a detailed report on {topic} in {country}.",
    "Write an article on {topic} for readers in {country}.",
    "Write a 150-word summary of {topic} in {country}.",
    "Compare {topic} in {country} with the rest of the world.",
)
_STEPS = (
    "Which file should be opened next? Give only the name.",
    "Say in one sentence what this log shows.",
    "What is the next command to run?",
    "Write a 60-word note on what you have found so far.",
)
_AGENT_ROLE = "You are a coding agent. Find out why build {number} fails, a step at a time."
_OPENING_TOKENS = 600  # enough for a task to be a run from its first step
_LOG_LINE_TOKENS = 12  # roughly


def question(rng: random.Random, *, long: bool) -> list[Message]:
    return [_user(_fill(rng.choice(_LONG if long else _QUICK), rng))]


def report(rng: random.Random, source_tokens: int) -> list[Message]:
    request = _fill(rng.choice(_REPORTS), rng)
    if not source_tokens:
        return [_user(request)]
    return [{"role": "system", "content": _log(rng, source_tokens)}, _user(request)]


def agent_steps(rng: random.Random, steps: int, step_tokens: int) -> Iterator[list[Message]]:
    """One task. Each step's prompt begins with all of the one before."""
    role = _AGENT_ROLE.format(number=rng.randrange(1000, 9999))
    messages = [{"role": "system", "content": f"{role}\n{_log(rng, _OPENING_TOKENS)}"}]
    for _ in range(steps):
        messages = [*messages, _user(f"{_log(rng, step_tokens)}\n{rng.choice(_STEPS)}")]
        yield messages
        messages = [*messages, {"role": "assistant", "content": "Show me the next part of the log."}]


def _fill(template: str, rng: random.Random) -> str:
    return template.format(
        topic=rng.choice(_TOPICS), country=rng.choice(_COUNTRIES), number=rng.randint(5, 25)
    )


def _log(rng: random.Random, tokens: int) -> str:
    return "\n".join(
        f"job {rng.randrange(999)} ran in {rng.randrange(99)} ms and is ok on node {rng.randrange(9)}"
        for _ in range(tokens // _LOG_LINE_TOKENS)
    )


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
