"""A scripted model that clients can work with. A real one of a size that runs here calls no tool.

Its template picks a script by the request. An agent is told to read its notes until its chat is long enough.
"""

import json

from testbed.scripted_model import write_scripted_model
from testbed.servers import MODELS_DIR, Ollama

MODEL = "coder"
CONTEXT_TOKENS = 32768
NOTES = "notes.txt"
LAST_WORD = "Finished."
TITLE = "Scripted title"
ENDLESS = "Write until you are stopped."  # as a system prompt

# For each agent, a tool with which it may read its notes unasked.
_READERS = {
    "exec_command": {"cmd": f"cat {NOTES}"},
    "bash": {"command": f"cat {NOTES}", "description": "Reads the notes"},
    "Bash": {"command": f"cat {NOTES}"},
    "grep_search": {"pattern": "Item"},
}
_TASK = "### Task:"


def _words(letter: str, count: int) -> list[str]:
    return [f" {letter}{number:03}" for number in range(count)]


_ANSWER = ["<answer>", "So,", *_words("a", 240), f" {LAST_WORD}"]
_ESSAY = ["<essay>", *_words("e", 100), " e000"]
_TITLE = ["<task>", *_words("t", 20), f' {{"title": "{TITLE}", "tags": ["Test"], "follow_ups": ["Why?"]}}']
_CALLS = [
    [
        f"<call {tool}>",
        *_words(f"c{number}", 40),
        f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>",
    ]
    for number, (tool, arguments) in enumerate(_READERS.items())
]
_TEMPLATE = """{{- $cue := "<answer>" }}{{ $results := "" }}
{{- range .Messages }}{{ if eq .Role "tool" }}{{ $results = print $results "." }}{{ end }}
{{- if eq .Content "ENDLESS" }}{{ $cue = "<essay>" }}{{ end }}
{{- if eq (printf "%.TASK_CHARSs" .Content) "TASK" }}{{ $cue = "<task>" }}{{ end }}{{ end }}
{{- if .Tools }}<|im_start|>system
Call these with JSON between <tool_call> and </tool_call>:
{{ range .Tools }}{{ .Function }}
{{- if and (eq .Function.Name READERS) (lt (len $results) CALLS) }}
{{- $cue = printf "<call %s>" .Function.Name }}{{ end }}{{ end }}<|im_end|>
{{ end }}{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}<|im_start|>{{ .Role }}
{{ if and $last (eq .Role "assistant") }}{{ $cue }}{{ end }}{{ .Content }}{{ if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}{{ if not (and $last (eq .Role "assistant")) }}<|im_end|>
{{ if $last }}<|im_start|>assistant
{{ $cue }}{{ end }}{{ end }}{{ end }}"""


def create_model(ollama: Ollama, *, calls: int, thin: bool = True) -> None:
    """An agent makes so many tool calls before it is answered."""
    weights = ollama.folder / f"{MODEL}.gguf"
    scripts = [_ANSWER, _ESSAY, _TITLE, *_CALLS]
    write_scripted_model(MODELS_DIR / "smol.gguf", weights, scripts, context_tokens=CONTEXT_TOKENS, thin=thin)
    template = _TEMPLATE
    for name, value in {
        "ENDLESS": ENDLESS,
        "TASK_CHARS": len(_TASK),
        "TASK": _TASK,
        "READERS": " ".join(f'"{tool}"' for tool in _READERS),
        "CALLS": calls,
    }.items():
        template = template.replace(name, str(value))
    parameters = f"PARAMETER num_thread 1\nPARAMETER num_ctx {CONTEXT_TOKENS}"
    ollama.create(MODEL, f'FROM {weights}\nTEMPLATE """{template}"""\n{parameters}')
