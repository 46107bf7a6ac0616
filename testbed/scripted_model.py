"""SmolLM2, scripted to think, write and call a tool, so that the engines' own parsers have work to do.

One layer is left, which adds nothing. Each token of the script is new to the vocabulary, and its embedding
selects the next. So it goes on from any place, as a trained model would. Its templates use Qwen3's tags.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np

_WORDS_IN_EACH_PART = 12
_THINKING, _TEXT, _ARGUMENT = ([f" {part}{n:03}" for n in range(_WORDS_IN_EACH_PART)] for part in "tac")
THINKING, TEXT, ARGUMENT = "Well," + "".join(_THINKING), "So," + "".join(_TEXT), "".join(_ARGUMENT)
TOOL = {
    "name": "write",
    "description": "Writes a file.",
    "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
}
_CALL = ["<tool_call>", '\n{"name": "write", "arguments": {"text": "', *_ARGUMENT, '"}}\n', "</tool_call>"]
_SCRIPT = ["assistant\n", "<think>", "\nWell,", *_THINKING, "</think>", "\n\nSo,", *_TEXT, *_CALL]
OUTPUT_TOKENS = len(_SCRIPT)  # without the first, which ends the prompt, and with the end of the turn
_END = "<|im_end|>"
_HEAD_WIDTH, _HEAD_WIDTHS = 64, {"llama.attention.key_length", "llama.attention.value_length"}
_THIN_SIZES = {
    "llama.attention.head_count": 1,
    "llama.attention.head_count_kv": 1,
    "llama.feed_forward_length": 64,
}

_TOOLS_HEADING = "Call these with JSON between <tool_call> and </tool_call>:"
JINJA_TEMPLATE = (
    r"""
{%- if tools %}{{ '<|im_start|>system\nHEADING\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content.strip() + '</think>\n\n' }}{% endif %}
{{- (m.content or '').lstrip() }}
{%- for call in m.tool_calls or [] %}{% set f = call.function %}
{{- '<tool_call>\n{"name": "' + f.name + '", "arguments": ' + f.arguments | tojson + '}\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
).replace("HEADING", _TOOLS_HEADING)
GO_TEMPLATE = """{{ if .Tools }}<|im_start|>system
HEADING
{{ range .Tools }}{{ .Function }}{{ end }}<|im_end|>
{{ end }}{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>
{{ .Thinking }}</think>

{{ end }}{{ .Content }}{{ if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}{{ if not (and $last (eq .Role "assistant")) }}<|im_end|>
{{ if $last }}<|im_start|>assistant
{{ end }}{{ end }}{{ end }}""".replace("HEADING", _TOOLS_HEADING)


def write_scripted_model(
    smol: Path,
    target: Path,
    scripts: Sequence[Sequence[str]] = (_SCRIPT,),
    *,
    context_tokens: int = 8192,
    thin: bool = False,
) -> None:
    """A script's first token is its cue, which ends the prompt. One that comes back to a token never ends.

    A `thin` layer has one head, so that a CPU reads a prompt many times faster than it writes, as a GPU does.
    """
    reader, writer = gguf.GGUFReader(smol), gguf.GGUFWriter(target, "llama")
    values = {name: field.contents() for name, field in reader.fields.items()}
    following: dict[str, str] = {}
    for script in scripts:
        following |= {script[-1]: _END} | dict(pairwise(script))
    tokens = values["tokenizer.ggml.tokens"]
    first_id = len(tokens)
    tokens += following
    ids = {token: number for number, token in enumerate(tokens)}
    values["tokenizer.ggml.token_type"] += [int(gguf.TokenType.USER_DEFINED)] * len(following)
    values |= {
        "llama.vocab_size": len(tokens),
        "llama.block_count": 1,
        "llama.context_length": context_tokens,
    }
    if thin:
        values |= _THIN_SIZES
    values.pop("tokenizer.chat_template", None)
    values.pop("tokenizer.ggml.scores", None)
    for name, field in reader.fields.items():
        if name in values and name != "general.architecture" and not name.startswith("GGUF."):
            writer.add_key_value(name, values[name], field.types[0], sub_type=field.types[-1])
    writer.add_chat_template(JINJA_TEMPLATE)
    for name in _HEAD_WIDTHS - reader.fields.keys():
        writer.add_uint32(name, _HEAD_WIDTH)

    # A dimension for each token of a script. Any other token is taken for the first script's second.
    width = values["llama.embedding_length"]
    embedding, output = np.zeros((2, len(tokens), width), np.float32)
    dimensions = {token: number for number, token in enumerate(following)}
    embedding[:first_id, dimensions[scripts[0][1]]] = 1
    for token, dimension in dimensions.items():
        embedding[ids[token], dimension] = 1
        output[ids[following[token]], dimension] = 4
    q8 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("token_embd.weight", gguf.quantize(embedding, q8), raw_dtype=q8)
    writer.add_tensor("output.weight", gguf.quantize(output, q8), raw_dtype=q8)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    heads, kv_heads = (values[f"llama.attention.head_count{each}"] for each in ("", "_kv"))
    hidden = values["llama.feed_forward_length"]
    shapes = {
        "attn_q": (heads * _HEAD_WIDTH, width),
        **dict.fromkeys(("attn_k", "attn_v"), (kv_heads * _HEAD_WIDTH, width)),
        "attn_output": (width, heads * _HEAD_WIDTH),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (hidden, width)),
        "ffn_down": (width, hidden),
    }
    for name, shape in shapes.items():
        writer.add_tensor(
            f"blk.0.{name}.weight", gguf.quantize(np.zeros(shape, np.float32), q8), raw_dtype=q8
        )
    for name in ("attn_norm", "ffn_norm"):
        writer.add_tensor(f"blk.0.{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
