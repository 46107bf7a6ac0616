"""Agents' runs."""

import json
from collections.abc import Iterator
from typing import Any

from corpus.answers import Answer, message, replies
from corpus.python_source import Module
from corpus.repository import Repository
from corpus.runs import Call, Turn, cut, steps

_MAX_TRANSCRIPT_BYTES = 4 * 2**20  # a longer one holds a run that is too long to keep

_SUBMISSIONS = "web/leaderboard/public/submissions/*/trajectories"
# Results on branches and in pull requests, by commit.
TAU2_RESULTS = {
    "8d9b507622399539925847638ebeb0c4cc5f3b56": ("data/simulations/*_telecom_llm_agent_gpt-4o_*.json",),
    "59d0fb96f4292815e1f6463fb2f139ffef47dc7f": (
        "src/experiments/model_training/results/gpt-4.1_retail_*.json",
        "src/experiments/model_training/results/gpt-4.1_telecom_default_*.json",
    ),
    "bfe508e486bce8484fd02e67dfd4bdead3ef5d74": (f"{_SUBMISSIONS}/claude-sonnet-4-5_airline_*_1trials.json",),
    "17044a0b19619b426f63a8dbbd008f7d4c0b32ba": (f"{_SUBMISSIONS}/ironshell_airline_*_run1.json",),
}


def claude_code_entire(repo: Repository) -> Iterator[Answer]:
    # Every checkpoint of a session holds its transcript so far.
    sessions: dict[str, list[Turn]] = {}
    for file in repo.files("*/full.jsonl"):
        if len(file.data) >= _MAX_TRANSCRIPT_BYTES:
            continue
        try:
            events = [each for each in file.jsonl() if each.get("type") in ("user", "assistant")]
        except json.JSONDecodeError:
            continue  # another agent's format, or broken by the publisher's redaction
        if events and "sessionId" in events[0]:
            session, turns = events[0]["sessionId"], _claude_code_turns(events)
            sessions[session] = max(sessions.get(session, []), turns, key=len)
    for session, turns in sessions.items():
        # Text in a tag is the program's own, and is the same in many sessions.
        typed = [turn.text for turn in turns if turn.role == "user" and not turn.text.startswith("<")]
        if typed and turns[0].role == "user":
            yield from steps("agent_coding", session, typed[0], turns)


def _claude_code_turns(events: list[Any]) -> list[Turn]:
    turns: list[Turn] = []
    answers: dict[str, Turn] = {}  # an answer is logged as an event for each of its blocks
    for event in events:
        body, timestamp = event["message"], event.get("timestamp")
        if event.get("isSidechain") or body.get("model") == "<synthetic>":
            continue
        blocks = _blocks(body["content"])
        if event["type"] == "user":
            for block in blocks:
                if block["type"] == "tool_result":
                    result = _joined(_blocks(block.get("content", "")), "text")
                    turns.append(Turn("tool", result, call_id=block["tool_use_id"], timestamp=timestamp))
            if text := _joined(blocks, "text"):
                turns.append(Turn("user", text, timestamp=timestamp))
            continue
        if body["id"] not in answers:
            answers[body["id"]] = Turn("assistant", model=body["model"])
            turns.append(answers[body["id"]])
        turn = answers[body["id"]]
        turn.text = (turn.text + _joined(blocks, "text")).strip()
        turn.thinking += _joined(blocks, "thinking")
        turn.calls += [Call(b["id"], b["name"], b["input"]) for b in blocks if b["type"] == "tool_use"]
        turn.timestamp = timestamp
    return turns


def _blocks(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _joined(blocks: list[Any], kind: str) -> str:
    return "\n".join(block[kind] for block in blocks if block["type"] == kind)


def mini_swe_gemini(repo: Repository) -> Iterator[Answer]:
    for file in repo.files("swebench_results/*.traj.json"):
        trajectory, turns = file.json(), []
        for index, each in enumerate(trajectory["messages"]):
            if each["role"] == "assistant":
                response = each["extra"]["response"]
                model = response["model"].rpartition("/")[2]
                # Gemini shows only a summary of its thinking.
                hidden = response["usage"]["completion_tokens_details"]["reasoning_tokens"]
                turns.append(Turn("assistant", each["content"], hidden_tokens=hidden, model=model))
            else:  # after the system's prompt and the task, each is a command's result
                turns.append(Turn(each["role"], cut(each["content"]) if index > 1 else each["content"]))
        yield from steps("agent_coding", file.path, trajectory["instance_id"], turns)


def livemcp(repo: Repository) -> Iterator[Answer]:
    tools = Module(repo.file("baseline/mcp_copilot/server.py")).tools("server.tool")
    file = repo.file("baseline/output/claude-sonnet-4-*.json")
    for task in file.json():
        turns = [_openai_turn(each, file.stem.partition("_")[0]) for each in task["messages"]]
        yield from steps("agent_tools", task["task_id"], task["Question"], turns, tools)


def _openai_turn(each: Any, model: str) -> Turn:
    calls = [
        Call(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"] or "{}"))
        for call in each.get("tool_calls") or ()
    ]
    author = model if each["role"] == "assistant" else None
    return Turn(
        each["role"], each.get("content") or "", calls, model=author, call_id=each.get("tool_call_id")
    )


def tau2(repo: Repository) -> Iterator[Answer]:
    agent = Module(repo.file("src/tau2/agent/llm_agent.py"))
    template, instruction = (
        agent.assigned("SYSTEM_PROMPT").strip(),
        agent.assigned("AGENT_INSTRUCTION").strip(),
    )
    for commit, patterns in TAU2_RESULTS.items():
        for file in repo.at(commit).files(*patterns):
            results = file.json()
            model = results["info"]["agent_info"]["llm"].rpartition("/")[2]
            environment = results["info"]["environment_info"]
            system = template.format(agent_instruction=instruction, domain_policy=environment["policy"])
            domain = f"src/tau2/domains/{environment['domain_name']}"
            tools = Module(*repo.files(f"{domain}/tools.py", f"{domain}/data_model.py")).tools("is_tool")
            for run in results["simulations"]:
                turns = [Turn("system", system), *_tau2_turns(run["messages"], model)]
                subject = f"tau2 {environment['domain_name']} {run['task_id']}"
                yield from steps("agent_tools", run["id"], subject, turns, tools)


def _tau2_turns(messages: list[Any], model: str) -> Iterator[Turn]:
    for index, each in enumerate(messages):
        role = each["role"]
        # The customer has tools too, which the agent does not see.
        if each.get("requestor") == "user" or (role == "user" and each.get("tool_calls")):
            continue
        yield Turn(
            role,
            each["content"] or "",
            [Call(call["id"], call["name"], call["arguments"]) for call in each.get("tool_calls") or ()],
            model=model if role == "assistant" and index else None,  # the greeting is scripted
            call_id=each.get("id"),
            timestamp=each["timestamp"],
        )


def tau_bench(repo: Repository) -> Iterator[Answer]:
    """As plain chats, with the calls written in the text."""
    for run in repo.file("historical_trajectories/gpt-4o-airline.json").json():
        turns = (_openai_turn(each, "gpt-4o") for each in run["traj"])
        yield from replies("agent_tools", "gpt-4o", [message(turn.role, turn.written) for turn in turns])
