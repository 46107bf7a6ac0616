"""Which requests may have their prompt read by another vLLM, and what that one is asked."""

from sidecar.protocols.reading import Json

TRANSFER_FIELD = "kv_transfer_params"

_CHAT, _COMPLETIONS, _RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
_PROMPT_FIELDS = {_CHAT: "messages", _COMPLETIONS: "prompt", _RESPONSES: "input"}
_UNSAFE_FIELDS = (
    # They need the prompt's own logits, which a KV cache does not hold.
    *("prompt_logprobs", "prompt_logprob_token_ids", "echo"),
    "use_beam_search",  # many engine requests, and one set of blocks
    "truncate_prompt_tokens",  # the cut can depend on the token limit, which differs between the attempts
    *("prompt_embeds", "ec_transfer_params"),
    *("previous_response_id", "previous_input_messages", "conversation", "background"),
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "reasoning_text")
_ASK_FOR_BLOCKS = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
)


def may_split(path: str, body: Json) -> bool:
    """True if it is one sequence, and both attempts are sure to make the same tokens of it."""
    if path not in _PROMPT_FIELDS or not (prompt := body.get(_PROMPT_FIELDS[path])):
        return False
    if any(body.get(field) not in (None, 1) for field in ("n", "best_of")):
        return False
    # By identity, since `prompt_logprobs: 0` asks for some.
    if any(body.get(field) is not None and body[field] is not False for field in _UNSAFE_FIELDS):
        return False
    if path == _RESPONSES and (body.get("tools") or body.get("truncation") == "auto"):
        return False  # the server may run these tools itself, and prompt the model again
    if isinstance(prompt, str):
        return path != _CHAT
    return path != _COMPLETIONS and isinstance(prompt, list) and all(map(_is_text, prompt))


def prefill_request(path: str, body: Json) -> Json:
    """Asks for one token, and for the prompt's blocks to be kept."""
    kept = {key: value for key, value in body.items() if key not in ("stream_options", "min_tokens")}
    limits: Json = {"max_tokens": 1}
    if path == _CHAT:
        limits["max_completion_tokens"] = 1
    elif path == _RESPONSES:
        limits = {"max_output_tokens": 1, "store": False}
    return kept | limits | {"stream": False, TRANSFER_FIELD: _ASK_FOR_BLOCKS}


def _is_text(message: object) -> bool:
    """Each attempt would fetch and encode media for itself, and might not get the same."""
    if not isinstance(message, dict):
        return False
    content = message.get("content")
    parts = content if isinstance(content, list) else ()
    return all(
        isinstance(part, str) or (isinstance(part, dict) and part.get("type") in _TEXT_PARTS)
        for part in parts
    )
