"""Models that think before they answer. Only those that show all their thinking can be measured."""

import re
from collections.abc import Iterator

from corpus.answers import Answer, request, split_thinking
from corpus.python_source import Module
from corpus.repository import Repository

_END_TOKEN = re.compile(r"<[|｜][^<>]*[|｜]>$")

TRACE_FILES = (
    *("1p1", "aime2023", "bridgeeasy10", "dh3", "glm45", "gptoss"),
    *("magmin", "minimax", "nemotron", "question2", "qwennew", "r17b"),
)
_SUMMARISE_THINKING = ("claude", "gemini", "grok", "o4")


def reasoning_facts(repo: Repository) -> Iterator[Answer]:
    instruction = Module(repo.file("gpt_oss_generate.py")).assigned("question")
    # The other `exd` files are of runs that were forced to think on.
    runs = ("*_exd0", "gpt-oss-20b/*_low_effort", "gpt-oss-20b/*_simpleqa_medium_effort")
    runs_of_grok = ("grok-3-mini/*_low_effort", "grok-3-mini/*_simpleqa_high_effort")
    for file in repo.files(*(f"outputs/{run}.jsonl" for run in (*runs, *runs_of_grok))):
        name, _, setting, *_ = file.stem.split("_")
        model = name if setting == "exd0" else f"{name}-{setting}"
        for each in file.jsonl():
            thinking = re.sub("</?think>", "", each["thought"] or "").strip()
            text = _END_TOKEN.sub("", each["response"] or "").strip()
            yield Answer("reasoning", model, request(instruction + each["problem"]), text, thinking)


def reasoning_physics(repo: Repository) -> Iterator[Answer]:
    system = Module(repo.file("api_evaluation/evaluate_r1.py")).entry("content", role="system")
    problems = repo.files("PHYSICS/PHYSICS-textonly/*.jsonl")
    questions = {each["id"]: each["questions"] for file in problems for each in file.jsonl()}
    for file in repo.files("outputs/deepseek-r1_together_output/*/response.jsonl"):
        for each in file.jsonl():
            thinking, text = split_thinking(each["solution"] or "")
            yield Answer("reasoning", "deepseek-r1", request(questions[each["id"]], system), text, thinking)


def reasoning_traces(repo: Repository) -> Iterator[Answer]:
    for file in repo.files(*(f"data/output_queries_{name}.json" for name in TRACE_FILES)):
        for each in file.json()["results"]:
            if each["llm"].startswith(_SUMMARISE_THINKING):
                continue
            for text, thinking in zip(each["output"], each["thinking"], strict=True):
                yield Answer("reasoning", each["llm"], request(each["prompt"]), text or "", thinking or "")
