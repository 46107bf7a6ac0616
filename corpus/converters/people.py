"""Prompts that people wrote."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from corpus.answers import Answer, message, replies, request
from corpus.python_source import Module
from corpus.repository import Repository

CJE_CONFIG_COMMIT = "698ffeab7a5fa7fccc71a5686a0bcdeae971d4df"
ARENA_BENCH_COMMIT = "4a705dd6963f777aba2ae79259e3013934e6e012"  # before those answers were removed
SKY_T1_COMMIT = "26781f8457dfd69a6eb29ab514b03af2ca08d62c"  # in a pull request
ARENA_BENCH_MODELS = (
    *("Llama-2-70b-chat", "Mistral-7B-Instruct-v0.1", "Mixtral-8x7B-Instruct-v0.1", "Starling-LM-7B-alpha"),
    *("claude-2.1", "gpt-3.5-turbo-1106", "gpt-4-1106-preview", "openchat_3.5"),
)
RU_ARENA_MODELS = (
    *("aya-expanse-8b", "gemma-2-9b-it", "gpt-3.5-turbo-0125"),
    *("gpt-4o-mini", "mistral-nemo-instruct-2407", "qwen2.5-14b-instruct"),
)


def wildchat(repo: Repository) -> Iterator[Answer]:
    for file in repo.files("public/output-wildchat/wildchat_*.json"):
        # Most of the files break off at their timestamp, which comes after all that is needed.
        held = json.loads(re.sub(r'"timestamp":\s*\Z', '"timestamp": null}}', file.text()))
        for chat in held if isinstance(held, list) else [held]:
            turns = [message(each["role"], each["content"]) for each in chat["messages"]]
            yield from replies("chat", chat["metadata"]["model"], turns)


def arena_llama(repo: Repository) -> Iterator[Answer]:
    config = Module(
        repo.at(CJE_CONFIG_COMMIT, "cimo-labs/cje-arena-experiments").file("experiment_config.py")
    )
    for run in ("base", "clone", "parallel_universe_prompt"):
        system = config.entry("system_prompt", name=run)
        for each in repo.file(f"examples/arena_sample/fresh_draws/{run}_responses.jsonl").jsonl():
            prompt = request(each["prompt"], system)
            yield Answer("chat", "llama-3.3-70b-instruct", prompt, each["response"] or "")


def arena_hard(repo: Repository) -> Iterator[Answer]:
    questions = [each for file in repo.files("data/arena-hard-v*/question.jsonl") for each in file.jsonl()]
    writing = {each["uid"] for each in questions if each["category"] == "creative_writing"}
    for file in (
        *repo.files("data/arena-hard-v0.1/model_answer/*", "data/arena-hard-v2.0/model_answer/o3-mini-*"),
        repo.at(SKY_T1_COMMIT).file("data/arena-hard-v2.0/model_answer/sky-t1-32b.jsonl"),
    ):
        for each in file.jsonl():
            *_, prompt, answer = each["messages"]
            task = "writing" if each["uid"] in writing else "chat_hard"
            yield Answer(task, each["model"], request(prompt["content"]), answer["content"]["answer"])
    yield from _mt_bench_layout(repo.at(ARENA_BENCH_COMMIT), "data/arena-bench-v1", ARENA_BENCH_MODELS)


def ru_arena(repo: Repository) -> Iterator[Answer]:
    return _mt_bench_layout(repo, "data/arena-hard-v0.1", RU_ARENA_MODELS)


def _mt_bench_layout(repo: Repository, folder: str, models: tuple[str, ...]) -> Iterator[Answer]:
    def first_turn(holder: Any) -> str:
        turn = holder["turns"][0]
        return turn if isinstance(turn, str) else str(turn["content"])

    prompts = {
        each["question_id"]: first_turn(each) for each in repo.file(f"{folder}/question.jsonl").jsonl()
    }
    for file in repo.files(*(f"{folder}/model_answer/{model}.jsonl" for model in models)):
        for each in file.jsonl():
            if prompt := prompts.get(each["question_id"]):
                yield Answer("chat", file.stem, request(prompt), first_turn(each["choices"][0]))


def oasst(repo: Repository) -> Iterator[Answer]:
    reports = (
        "anthropic/*_sample.jsonl",
        "chat-gpt/*_sample.json",
        "deepseek/*",
        "oasst-sft/1k-prompts/result_*",
    )
    for file in repo.files(*(f"sampling_reports/{report}" for report in reports)):
        report = file.json()
        model = report["model_name"].rpartition("/")[2]
        # The fine-tunes answered each prompt under six settings, and would swamp the rest.
        samples = 1 if model.startswith("oasst") else None
        for each in report["prompts"]:
            for text in each["results"][0]["outputs"][:samples]:
                yield Answer("chat", model, request(each["prompt"]), text.removesuffix("<|endoftext|>"))


def expertqa(repo: Repository) -> Iterator[Answer]:
    """The model's own answer where it is at hand, or else the one that the expert revised."""
    answered = set()
    for file in repo.files("data/lfqa/*_test.jsonl", "data/lfqa/*_val.jsonl"):
        for each in file.jsonl():
            for system, answer in each["answers"].items():
                model = "bing-chat" if system == "bing_chat" else "gpt-4"
                if each["question"] not in answered:
                    answered.add(each["question"])
                    yield Answer("chat", model, request(each["question"]), answer["answer_string"])
    for file in repo.files("data/lfqa/rand_lfqa_*.json"):
        for each in file.jsonl():
            if each["question"] not in answered:
                answered.add(each["question"])
                yield Answer("chat", "gpt-4-or-bing-chat-reviewed", request(each["question"]), each["answer"])


def realhumaneval(repo: Repository) -> Iterator[Answer]:
    for each in repo.file("data/chat_data.csv").csv():
        chat = [message(turn["role"], turn["content"]) for turn in ast.literal_eval(each["request"])]
        yield Answer("chat", each["model"].removesuffix(" (chat)"), chat, each["response"])


def simarena_writing(repo: Repository) -> Iterator[Answer]:
    for each in repo.file("data/document_creation_annotations_for_benchmarking.json").json():
        chat = []
        for query, response in zip(each["user_queries"], each["ai_responses"], strict=True):
            chat += [message("user", query), message("assistant", response)]
        yield from replies("chat", each["model"], chat)
