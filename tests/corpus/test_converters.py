"""Each converter on a made-up sample in its source's layout."""

import io
import json
import zipfile

from corpus.answers import message, request
from corpus.converters import agents, people, tasks, thinking
from corpus.sources import SOURCES

HI, HELLO = message("user", "Hi"), message("assistant", "Hello")
CALL = {"id": "c7", "function": {"name": "find", "arguments": '{"q":1}'}}
CALL_TEXT = '{"name": "find", "arguments": {"q": 1}}'
OPENAI_RUN = [
    HI,
    {"role": "assistant", "tool_calls": [CALL]},
    message("tool", "1") | {"tool_call_id": "c7"},
    HELLO,
]


def seen(answers):
    """Each answer's model, what it was sent, and what it said."""
    return [(each.model, [turn["content"] for turn in each.messages], each.text) for each in answers]


def test_every_source_has_a_test():
    assert [name for name in SOURCES if f"test_{name}" not in globals()] == []


def test_claude_code_entire(host):
    def event(kind, content, **body):
        return {"type": kind, "sessionId": "s", "message": {"content": content, **body}}

    events = [
        {"type": "progress"},
        event("user", "<caveat>"),
        event("user", "Fix it"),
        event("assistant", [{"type": "thinking", "thinking": "Hmm"}], id="1", model="m"),
        event(
            "assistant",
            [{"type": "tool_use", "id": "t", "name": "find", "input": {"q": 1}}],
            id="1",
            model="m",
        ),
        event("user", "A subagent's task") | {"isSidechain": True},
        event(
            "user", [{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "1"}]}]
        ),
        event("assistant", "Fixed", id="2", model="m"),
        event("assistant", "API error", id="3", model="<synthetic>"),
    ]
    repo = host.commit({"a/full.jsonl": events, "b/full.jsonl": events[:5], "c/full.jsonl": "{\n"})
    answers = list(agents.claude_code_entire(repo))
    assert seen(answers) == [
        ("m", ["<caveat>", "Fix it"], CALL_TEXT),
        ("m", ["<caveat>", "Fix it", "", "1"], "Fixed"),
    ]
    assert (answers[0].thinking, answers[0].step.subject) == ("Hmm", "Fix it")


def test_mini_swe_gemini(host):
    usage = {"completion_tokens_details": {"reasoning_tokens": 9}}
    reply = HELLO | {"extra": {"response": {"model": "google/gemini", "usage": usage}}}
    long = message("user", "x " * 3_001)
    trajectory = {"instance_id": "bug-1", "messages": [message("system", "S"), long, reply, long, reply]}
    _, last = agents.mini_swe_gemini(host.commit({"swebench_results/r/bug-1.traj.json": trajectory}))
    assert (last.model, last.hidden_tokens, last.step.subject) == ("gemini", 9, "bug-1")
    assert ["[cut" in turn["content"] for turn in last.messages] == [False, False, False, True]


def test_livemcp(host):
    files = {
        "baseline/mcp_copilot/server.py": "@server.tool(name='find')\ndef f(q: int): ...",
        "baseline/output/claude-sonnet-4-1_embedder.json": [
            {"task_id": "1", "Question": "Hi", "messages": OPENAI_RUN}
        ],
    }
    answers = list(agents.livemcp(host.commit(files)))
    assert seen(answers) == [
        ("claude-sonnet-4-1", ["Hi"], CALL_TEXT),
        ("claude-sonnet-4-1", ["Hi", "", "1"], "Hello"),
    ]
    assert [tool["function"]["name"] for tool in answers[0].tools] == ["find"]


def test_tau2(host, monkeypatch):
    customers_call = {
        "role": "user",
        "content": None,
        "tool_calls": [{"id": "u", "name": "reboot", "arguments": {}}],
    }
    customers_result = message("tool", "rebooted") | {"requestor": "user"}
    turns = [message("assistant", "Welcome"), HI, HELLO, customers_call, customers_result, HI, HELLO]
    run = {
        "id": "r",
        "task_id": "4",
        "messages": [turn | {"timestamp": "2025-01-01T00:00:00"} for turn in turns],
    }
    info = {
        "agent_info": {"llm": "host/m"},
        "environment_info": {"domain_name": "shop", "policy": "No refunds"},
    }
    repo = host.commit(
        {
            "src/tau2/agent/llm_agent.py": "AGENT_INSTRUCTION = ' Help '.strip()\n"
            "SYSTEM_PROMPT = '{agent_instruction}: {domain_policy}'",
            "src/tau2/domains/shop/tools.py": "@is_tool(READ)\ndef find(self, q: Query): ...",
            "src/tau2/domains/shop/data_model.py": "Query = str",
            "results.json": {"info": info, "simulations": [run]},
        }
    )
    monkeypatch.setattr(agents, "TAU2_RESULTS", {repo.commit: ["results.json"]})
    answers = list(agents.tau2(repo))
    start = ["Help: No refunds", "Welcome", "Hi"]
    assert seen(answers) == [("m", start, "Hello"), ("m", [*start, "Hello", "Hi"], "Hello")]
    assert answers[0].step.subject == "tau2 shop 4"
    assert answers[0].tools[0]["function"]["parameters"]["properties"] == {"q": {"type": "string"}}


def test_tau_bench(host):
    repo = host.commit({"historical_trajectories/gpt-4o-airline.json": [{"traj": OPENAI_RUN}]})
    assert seen(agents.tau_bench(repo)) == [
        ("gpt-4o", ["Hi"], CALL_TEXT),
        ("gpt-4o", ["Hi", CALL_TEXT, "1"], "Hello"),
    ]


def test_reasoning_facts(host):
    runs = (
        *("qwen/Q-8B_frames_exd0", "qwen/Q-8B_frames_exd2"),
        *("gpt-oss-20b/oss_frames_low_effort", "gpt-oss-20b/oss_simpleqa_medium_effort"),
        *("grok-3-mini/grok_frames_low_effort", "grok-3-mini/grok_simpleqa_high_effort"),
    )
    lines = [{"problem": "Who?", "thought": "<think>\nHmm\n</think>", "response": "Ann<|im_end|>"}]
    files = {f"outputs/{run}.jsonl": lines for run in runs} | {
        "gpt_oss_generate.py": "question = 'Say: ' + x"
    }
    answers = list(thinking.reasoning_facts(host.commit(files)))
    models = ("oss-low", "oss-medium", "grok-low", "grok-high", "Q-8B")
    assert seen(answers) == [(model, ["Say: Who?"], "Ann") for model in models]
    assert {answer.thinking for answer in answers} == {"Hmm"}


def test_reasoning_physics(host):
    solutions = [{"id": "a", "solution": "<think>Hmm</think> 42"}, {"id": "a", "solution": "<think>Cut o"}]
    files = {
        "api_evaluation/evaluate_r1.py": "send({'role': 'system', 'content': 'Solve.'})",
        "PHYSICS/PHYSICS-textonly/optics.jsonl": [{"id": "a", "questions": "How far?"}],
        "outputs/deepseek-r1_together_output/optics/response.jsonl": solutions,
    }
    answers = list(thinking.reasoning_physics(host.commit(files)))
    assert [(answer.thinking, answer.text) for answer in answers] == [("Hmm", "42"), ("Cut o", "")]
    assert answers[0].messages == request("How far?", "Solve.")


def test_reasoning_traces(host, monkeypatch):
    monkeypatch.setattr(thinking, "TRACE_FILES", ["a"])
    result = {"prompt": "Why?", "output": ["So", None], "thinking": ["Hmm", "Cut o"]}
    results = [result | {"llm": "open"}, result | {"llm": "claude-summarising"}]
    answers = thinking.reasoning_traces(host.commit({"data/output_queries_a.json": {"results": results}}))
    assert [(a.model, a.thinking, a.text) for a in answers] == [("open", "Hmm", "So"), ("open", "Cut o", "")]


def test_wildchat(host):
    chat = {"messages": [HI, HELLO], "metadata": {"model": "m", "timestamp": "now"}}
    forms = {"whole": chat, "listed": [chat], "broken": json.dumps(chat).removesuffix('"now"}}')}
    repo = host.commit({f"public/output-wildchat/wildchat_{name}.json": form for name, form in forms.items()})
    assert seen(people.wildchat(repo)) == [("m", ["Hi"], "Hello")] * 3


def test_arena_llama(host, monkeypatch):
    runs = ("base", "clone", "parallel_universe_prompt")
    policies = repr([{"name": run, "system_prompt": run.upper()} for run in runs])
    config = host.commit({"experiment_config.py": policies}, "cimo-labs/cje-arena-experiments")
    monkeypatch.setattr(people, "CJE_CONFIG_COMMIT", config.commit)
    lines = [{"prompt": "Hi", "response": "Hello"}]
    repo = host.commit({f"examples/arena_sample/fresh_draws/{run}_responses.jsonl": lines for run in runs})
    assert seen(people.arena_llama(repo)) == [
        ("llama-3.3-70b-instruct", [run.upper(), "Hi"], "Hello") for run in runs
    ]


def mt_bench_files(folder, question, answer):
    return {
        f"{folder}/question.jsonl": [{"question_id": 1, "turns": [question]}],
        f"{folder}/model_answer/m.jsonl": [
            {"question_id": n, "choices": [{"turns": [answer]}]} for n in (1, 2)
        ],
    }


def test_arena_hard(host, monkeypatch):
    def lines(model, uid):
        return [{"uid": uid, "model": model, "messages": [HI, {"content": {"answer": "Hello"}}]}]

    repo = host.commit(
        {
            "data/arena-hard-v2.0/question.jsonl": [{"uid": "poem", "category": "creative_writing"}],
            "data/arena-hard-v0.1/model_answer/a.jsonl": lines("a", "code"),
            "data/arena-hard-v2.0/model_answer/o3-mini-1.jsonl": lines("o3", "poem"),
            "data/arena-hard-v2.0/model_answer/sky-t1-32b.jsonl": lines("sky", "code"),
            **mt_bench_files("data/arena-bench-v1", "Hi", "Hello"),
        }
    )
    monkeypatch.setattr(people, "SKY_T1_COMMIT", repo.commit)
    monkeypatch.setattr(people, "ARENA_BENCH_COMMIT", repo.commit)
    monkeypatch.setattr(people, "ARENA_BENCH_MODELS", ["m"])
    answers = list(people.arena_hard(repo))
    assert seen(answers) == [(model, ["Hi"], "Hello") for model in ("a", "o3", "sky", "m")]
    assert [answer.task for answer in answers] == ["chat_hard", "writing", "chat_hard", "chat"]


def test_ru_arena(host, monkeypatch):
    monkeypatch.setattr(people, "RU_ARENA_MODELS", ["m"])
    repo = host.commit(mt_bench_files("data/arena-hard-v0.1", {"content": "Привет"}, {"content": "Да"}))
    assert seen(people.ru_arena(repo)) == [("m", ["Привет"], "Да")]


def test_oasst(host):
    prompts = [
        {"prompt": "Hi", "results": [{"outputs": ["One<|endoftext|>", "Two"]}, {"outputs": ["Three"]}]}
    ]
    reports = {
        "anthropic/a_sample.jsonl": "a",
        "chat-gpt/b_sample.json": "b",
        "deepseek/c.jsonl": "c",
        "oasst-sft/1k-prompts/result_0.json": "someone/oasst-1",
    }
    repo = host.commit(
        {f"sampling_reports/{path}": {"model_name": m, "prompts": prompts} for path, m in reports.items()}
    )
    hosted = [(model, ["Hi"], text) for model in "abc" for text in ("One", "Two")]
    assert seen(people.oasst(repo)) == [*hosted, ("oasst-1", ["Hi"], "One")]


def test_expertqa(host):
    files = {
        "data/lfqa/a_test.jsonl": [{"question": "A?", "answers": {"bing_chat": {"answer_string": "Own"}}}],
        "data/lfqa/a_val.jsonl": [{"question": "B?", "answers": {"rr_gpt4": {"answer_string": "Own"}}}],
        "data/lfqa/rand_lfqa_a.json": "\n".join(
            json.dumps({"question": q, "answer": "Revised"}) for q in ("A?", "C?")
        ),
    }
    assert seen(people.expertqa(host.commit(files))) == [
        ("bing-chat", ["A?"], "Own"),
        ("gpt-4", ["B?"], "Own"),
        ("gpt-4-or-bing-chat-reviewed", ["C?"], "Revised"),
    ]


def test_realhumaneval(host):
    repo = host.commit({"data/chat_data.csv": f'request,response,model\n"{[HI]}","One\nTwo",m (chat)\n'})
    assert seen(people.realhumaneval(repo)) == [("m", ["Hi"], "One\nTwo")]


def test_simarena_writing(host):
    chats = [{"model": "m", "user_queries": ["Draft", "Shorter"], "ai_responses": ["Long", "Short"]}]
    repo = host.commit({"data/document_creation_annotations_for_benchmarking.json": chats})
    assert seen(people.simarena_writing(repo)) == [
        ("m", ["Draft"], "Long"),
        ("m", ["Draft", "Long", "Shorter"], "Short"),
    ]


def test_complexbench(host, monkeypatch):
    monkeypatch.setattr(tasks, "COMPLEXBENCH_MODELS", ["m1.5"])
    repo = host.commit({"llm_generations/m1.5.jsonl": [{"instruction": "你好", "generated": "好"}]})
    assert seen(tasks.complexbench(repo)) == [("m1.5", ["你好"], "好")]


def test_mt_eval(host):
    turn = {"user": "Hi", "sys": "Hello", "id": "3_ner_1"}
    files = {
        "raw_data/mt-bench_extended.jsonl": [{"conversation": [turn, turn]}],
        "raw_data/refinement_multi_inst.jsonl": [[turn]],
    }
    found = [(each.task, each.messages, each.text) for each in tasks.mt_eval(host.commit(files))]
    assert found == [
        ("chat", [HI], "Hello"),
        ("chat", [HI, HELLO, HI], "Hello"),
        ("extraction", [HI], "Hello"),
    ]


def test_mtrag(host):
    asked = [{"speaker": "user", "text": "Hi"}]
    judged = {
        "documents": [{"document_id": "d", "text": " Facts "}],
        "tasks": [{"task_id": "t", "input": asked, "contexts": [{"document_id": "d"}]}],
        "evaluations": [{"task_id": "t", "model_id": "m", "model_response": "Hello"}],
    }
    references = [
        {"input": asked, "contexts": [], "targets": [{"text": "No idea", "metadata": {"author_id": author}}]}
        for author in ("mixtral-1", "a person")
    ]
    files = {
        "mtrag-human/evaluations/reference_subset_with_human_evaluations.json": judged,
        "mtragun-human/generation_tasks/reference.jsonl": references,
    }
    assert seen(tasks.mtrag(host.commit(files))) == [
        ("m", ["PASSAGE 1\nFacts", "Hi"], "Hello"),
        ("mixtral-8x7b-instruct-reviewed", ["Hi"], "No idea"),
    ]


def test_llmbar(host, monkeypatch):
    monkeypatch.setattr(tasks, "JUDGES", {"J": "m"})
    case = {"input": "{task}", "output_1": "x", "output_2": "y"}
    verdicts = {"swap = False": {"completion": ["first"]}, "swap = True": {"completion": ["second"]}}
    prompts = "LLMEvaluator/evaluators/prompts"
    files = {f"{prompts}/auxiliary/Metrics.txt": "<|im_start|>user\nCriteria for {input}\n<|im_end|>"}
    expected = []
    for sets, method in (("CaseStudy", "CoT"), ("CaseStudy", "Vanilla"), ("Processed", "Vanilla_NoRules")):
        template = f"<|im_start|>system\n{method}\n<|im_end|>\n"
        template += "<|im_start|>user\n{output_1}{output_2}\n<|im_end|>"
        files[f"{prompts}/comparison/{method}.txt"] = template
        files[f"Dataset/{sets}/a/J/{method}/result.json"] = [case | {"results": [verdicts]}]
        files[f"Dataset/{sets}/a/J/Metrics_Reference/result.json"] = [case | {"results": [["Be right"]]}]
        expected += [("m", [method, "xy"], "first"), ("m", [method, "yx"], "second")]
    assert (
        seen(tasks.llmbar(host.commit(files))) == expected + [("m", ["Criteria for {task}"], "Be right")] * 2
    )


def test_translation(host):
    files = {
        "README.md": "- zero-shot\n>Into [target language]:\n>\n>[input]\n\n- 1-shot\n>Other\n",
        "evaluation/testset/wmt-testset/deen/test.de-en.de": "Ja\n",
        "evaluation/testset/wmt-testset/deen/test.de-en.en": "A person's translation\n",
        "evaluation/system-outputs/ChatGPT/zeroshot/deen/test.de-en.en": "Yes\n",
        "evaluation/system-outputs/GPT-4/deen/out.txt": "Yeah\n",
    }
    prompt = ["Into English:\n\nJa"]
    assert seen(tasks.translation(host.commit(files))) == [
        ("gpt-3.5-turbo", prompt, "Yes"),
        ("gpt-4", prompt, "Yeah"),
    ]


def test_zeroeval(host, monkeypatch):
    monkeypatch.setattr(tasks, "ZEROEVAL_MODELS", ["m"])
    monkeypatch.setattr(tasks, "ZEROEVAL_SETS", {"gsm": ("maths_json", "qwen")})
    results = [{"chat_history": ["1+1?"], "output": ["2"]}]
    repo = host.commit({f"result_dirs/gsm/{model}.json": results for model in ("m", "other", "qwen")})
    assert seen(tasks.zeroeval(repo)) == [("m", ["1+1?"], "2"), ("qwen", ["1+1?"], "2")]


def test_math_qwen(host):
    folder = "reasoninggym-paper-experiments/math-evals/Qwen/Qwen2.5-3B-Instruct/math_eval"
    names = ("mawps", "olympiadbench", "svamp")
    repo = host.commit(
        {f"{folder}/{name}/a.jsonl": [{"question": name, "code": ["2"]}] for name in (*names, "gsm8k")}
    )
    assert seen(tasks.math_qwen(repo)) == [("Qwen2.5-3B-Instruct", [name], "2") for name in names]


def test_reasoning_gym(host):
    completions = [{"full_model_response": "One"}, {"full_model_response": "Two"}]
    puzzles = {"system_prompt": "Solve.", "results": [{"question": "Maze", "completions": completions}]}
    models = ("gemma-3-27b-it", "llama-3.3-70b-instruct")
    runs = [f"reasoninggym-paper-experiments/zero-shot/easy/maker_{model}_1" for model in models]
    repo = host.commit({f"{run}/games/maze.json": puzzles for run in runs} | {f"{runs[0]}/summary.json": {}})
    assert seen(tasks.reasoning_gym(repo)) == [(model, ["Solve.", "Maze"], "One") for model in models]


def test_mmlu_pro(host):
    files = {"cot_prompt_lib/initial_prompt.txt": "On {$}.\n\n"}
    for name, field in (
        ("Meta-Llama-3_1-8B-Instruct", "generated_text"),
        ("gemini-1.5-flash-002", "model_outputs"),
    ):
        question = {"category": "law", "question": "May I?", "options": ["Yes", "No"], field: "B"}
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            archive.writestr(f"model_outputs_{name}_5shots.json", json.dumps([question]))
        files[f"eval_results/model_outputs_{name}_5shots.zip"] = data.getvalue()
    prompt = ["On law.\n\nQuestion:\nMay I?\nOptions:\nA. Yes\nB. No\n"]
    assert seen(tasks.mmlu_pro(host.commit(files))) == [
        ("Meta-Llama-3.1-8B-Instruct", prompt, "B"),
        ("gemini-1.5-flash-002", prompt, "B"),
    ]


def test_arxiv_digest(host):
    papers = [
        {"id": "1", "summary": "Cats", "AI": {"gist": "猫"}},
        {"id": "2", "summary": "Dogs", "AI": {"gist": "Error"}},
    ]
    files = {
        f"data/2025-{day}_AI_enhanced_Chinese.jsonl": papers for day in ("07-11", "07-20", "08-01", "10-01")
    } | {
        "ai/system.txt": "In {language}.",
        "ai/template.txt": "Sum up {content}",
        "ai/structure.py": "class Structure(BaseModel):\n    gist: str",
    }
    [answer] = tasks.arxiv_digest(host.commit(files))
    assert answer.messages == request("Sum up Cats", "In Chinese.")
    assert json.loads(answer.text) == {
        "name": answer.tools[0]["function"]["name"],
        "arguments": {"gist": "猫"},
    }
