"""Benchmarks and batch jobs, whose prompts mostly come from templates."""

import io
import json
import re
import string
import zipfile
from collections.abc import Iterator
from typing import Any

from corpus.answers import Answer, Message, call_text, message, replies, request
from corpus.python_source import Module
from corpus.repository import Repository, SourceError

COMPLEXBENCH_MODELS = ("claude3_opus", "glm4", "gpt4_1106", "internlm2_20b", "qwen1.5_72b", "qwen1.5_7b")
_MT_EVAL_TASKS = {
    "sum": "summarisation",
    "trans": "translation",
    "rewrite": "rewrite",
    **dict.fromkeys(("qa", "short-qa"), "doc_qa"),
    **dict.fromkeys(("pos", "ner", "rel"), "extraction"),
}
_MTRAG_REFERENCE = "mixtral-8x7b-instruct-reviewed"
_LLMBAR_PROMPTS = "LLMEvaluator/evaluators/prompts"
JUDGES = {"ChatGPT": "gpt-3.5-turbo-0613", "GPT-4": "gpt-4", "LLaMA2": "llama-2-70b-chat"}
_TRANSLATORS = {"ChatGPT/zeroshot": "gpt-3.5-turbo", "GPT-4": "gpt-4"}
_LANGUAGES = {"de": "German", "en": "English", "fr": "French", "ru": "Russian", "zh": "Chinese"}
ZEROEVAL_MODELS = ("Meta-Llama-3.1-8B-Instruct", "gemma-2-9b-it", "gpt-4o-mini-2024-07-18")
ZEROEVAL_SETS = {
    "crux": ("code_json", "Qwen2.5-7B-Instruct"),
    "gsm": ("maths_json", "Qwen2-7B-Instruct"),
    "math-l5": ("maths_json", "Qwen2.5-7B-Instruct"),
}
_GYM = "reasoninggym-paper-experiments"


def complexbench(repo: Repository) -> Iterator[Answer]:
    for file in repo.files(*(f"llm_generations/{model}.jsonl" for model in COMPLEXBENCH_MODELS)):
        for each in file.jsonl():
            yield Answer("instruction", file.stem, request(each["instruction"]), each["generated"] or "")


def mt_eval(repo: Repository) -> Iterator[Answer]:
    chats = [("chat", each["conversation"]) for each in repo.file("raw_data/mt-bench_extended.jsonl").jsonl()]
    for turns in repo.file("raw_data/refinement_multi_inst.jsonl").jsonl():
        chats.append((_MT_EVAL_TASKS[turns[0]["id"].split("_")[1]], turns))
    for task, turns in chats:
        chat = []
        for turn in turns:
            chat += [message("user", turn["user"]), message("assistant", turn["sys"])]
        yield from replies(task, "gpt-4-reviewed", chat)


def mtrag(repo: Repository) -> Iterator[Answer]:
    judged = repo.file("mtrag-human/evaluations/reference_subset_with_human_evaluations.json").json()
    documents = {each["document_id"]: each["text"] for each in judged["documents"]}
    tasks = {each["task_id"]: each for each in judged["tasks"]}
    for each in judged["evaluations"]:
        task = tasks[each["task_id"]]
        passages = [documents[context["document_id"]] for context in task["contexts"]]
        model = _MTRAG_REFERENCE if each["model_id"] == "reference" else each["model_id"]
        yield Answer("rag", model, _rag_request(task, passages), each["model_response"])
    for task in repo.file("mtragun-human/generation_tasks/reference.jsonl").jsonl():
        target = task["targets"][0]
        if target.get("metadata", {}).get("author_id", "").startswith("mixtral"):
            passages = [context["text"] for context in task["contexts"]]
            yield Answer("rag", _MTRAG_REFERENCE, _rag_request(task, passages), target["text"])


def _rag_request(task: Any, passages: list[str]) -> list[Message]:
    chat = [
        message("user" if each["speaker"] == "user" else "assistant", each["text"]) for each in task["input"]
    ]
    system = "\n\n".join(f"PASSAGE {number}\n{text.strip()}" for number, text in enumerate(passages, 1))
    return [message("system", system), *chat] if passages else chat


def llmbar(repo: Repository) -> Iterator[Answer]:
    prompts = {file.stem: file.text() for file in repo.files(f"{_LLMBAR_PROMPTS}/comparison/*.txt")}
    criteria = repo.file(f"{_LLMBAR_PROMPTS}/auxiliary/Metrics.txt").text()
    for judge, model in JUDGES.items():
        for task, sets, method in (
            ("judge", "CaseStudy", "CoT"),
            ("classification", "CaseStudy", "Vanilla"),
            ("classification", "Processed", "Vanilla_NoRules"),
        ):
            for file in repo.files(f"Dataset/{sets}/*/{judge}/{method}/result.json"):
                for each in file.json():
                    swapped = each | {"output_1": each["output_2"], "output_2": each["output_1"]}
                    for order, values in (("swap = False", each), ("swap = True", swapped)):
                        verdict = each["results"][0][order]["completion"][0]
                        yield Answer(task, model, _chatml(prompts[method], values), verdict or "")
        # This method begins by having the judge write its criteria.
        pattern = f"*/{judge}/Metrics_Reference/result.json"
        for file in repo.files(f"Dataset/CaseStudy/{pattern}", f"Dataset/Processed/{pattern}"):
            for each in file.json():
                yield Answer("judge", model, _chatml(criteria, each), each["results"][0][0] or "")


def _chatml(template: str, values: dict[str, Any]) -> list[Message]:
    turns = re.findall(r"<\|im_start\|>(\w+)\n(.*?)\s*<\|im_end\|>", template, re.DOTALL)
    return [message(role, content.format_map(values)) for role, content in turns]


def translation(repo: Repository) -> Iterator[Answer]:
    quote = re.search(r"^- zero-shot\s*\n((?:>.*\n)+)", repo.file("README.md").text(), re.MULTILINE)
    if not quote:
        raise SourceError("README.md has no zero-shot template")
    template = "\n".join(line.removeprefix(">") for line in quote[1].splitlines())
    for folder, model in _TRANSLATORS.items():
        for file in repo.files(f"evaluation/system-outputs/{folder}/????/*"):
            pair = file.path.split("/")[-2]
            sentences = repo.file(f"evaluation/testset/wmt-testset/{pair}/*.{pair[:2]}").lines()
            prompt = template.replace("[target language]", _LANGUAGES[pair[2:]])
            for sentence, text in zip(sentences, file.lines(), strict=True):
                yield Answer("translation", model, request(prompt.replace("[input]", sentence.strip())), text)


def zeroeval(repo: Repository) -> Iterator[Answer]:
    for name, (task, qwen) in ZEROEVAL_SETS.items():
        for file in repo.files(*(f"result_dirs/{name}/{model}.json" for model in (*ZEROEVAL_MODELS, qwen))):
            for each in file.json():
                yield Answer(task, file.stem, request(each["chat_history"][0]), each["output"][0])


def math_qwen(repo: Repository) -> Iterator[Answer]:
    model = "Qwen2.5-3B-Instruct"
    folder = f"{_GYM}/math-evals/Qwen/{model}/math_eval"
    for file in repo.files(*(f"{folder}/{name}/*.jsonl" for name in ("mawps", "olympiadbench", "svamp"))):
        for each in file.jsonl():
            yield Answer("maths", model, request(each["question"]), each["code"][0])


def reasoning_gym(repo: Repository) -> Iterator[Answer]:
    for model in ("gemma-3-27b-it", "llama-3.3-70b-instruct"):
        for file in repo.files(f"{_GYM}/zero-shot/*_{model}_*/*/*.json"):
            puzzles = file.json()
            for each in puzzles["results"]:
                prompt = request(each["question"], puzzles["system_prompt"])
                for completion in each["completions"][:1]:
                    yield Answer("puzzle", model, prompt, completion["full_model_response"] or "")


def mmlu_pro(repo: Repository) -> Iterator[Answer]:
    instruction = repo.file("cot_prompt_lib/initial_prompt.txt").text().strip()
    for model, name, field in (
        ("Meta-Llama-3.1-8B-Instruct", "Meta-Llama-3_1-8B-Instruct", "generated_text"),
        ("gemini-1.5-flash-002", "gemini-1.5-flash-002", "model_outputs"),
    ):
        archive = zipfile.ZipFile(io.BytesIO(repo.file(f"eval_results/model_outputs_{name}_5shots.zip").data))
        for each in json.loads(archive.read(f"model_outputs_{name}_5shots.json")):
            lettered = zip(string.ascii_uppercase, each["options"], strict=False)
            options = "".join(f"{letter}. {option}\n" for letter, option in lettered)
            head = instruction.replace("{$}", each["category"])
            prompt = f"{head}\n\nQuestion:\n{each['question']}\nOptions:\n{options}"
            yield Answer("multiple_choice", model, request(prompt), each[field])


def arxiv_digest(repo: Repository) -> Iterator[Answer]:
    system = repo.file("ai/system.txt").text().format(language="Chinese")
    template = repo.file("ai/template.txt").text()
    tool = Module(repo.file("ai/structure.py")).model_as_tool("Structure")
    fields = tool["function"]["parameters"]["properties"]
    # The templates last changed on 10 July. A paper may be listed on several days.
    days = ("07-1[1-9]", "07-[23]?", "0[89]-??", "10-??")
    files = repo.files(*(f"data/2025-{day}_AI_enhanced_Chinese.jsonl" for day in days))
    for each in {each["id"]: each for file in files for each in file.jsonl()}.values():
        summary = each.get("AI", {})
        # A failed call left placeholders in English.
        if summary.keys() == fields.keys() and not any(text.isascii() for text in summary.values()):
            prompt = request(template.format(content=each["summary"]), system)
            yield Answer("summarise", "deepseek-chat", prompt, call_text("Structure", summary), tools=[tool])
