"""Every route of each engine, as its source declares them, by what an ordinary tenant is to get.

vLLM 0.36.0, SGLang 1.0.1, llama.cpp f5e6915c2, Ollama 0.33.0 and llama-swap. A method applies to the paths
after it.
"""

OPEN = {
    "vllm": """
        POST /classify /cohere/v2/chat /cohere/v2/chat/render /detokenize /generative_scoring
        /inference/v1/generate /invocations /pooling /rerank /score /tokenize /v1/audio/transcriptions
        /v1/audio/translations /v1/chat/completions /v1/chat/completions/batch /v1/chat/completions/derender
        /v1/chat/completions/render /v1/completions /v1/completions/derender /v1/completions/render
        /v1/decisions /v1/embeddings /v1/messages /v1/messages/count_tokens /v1/messages/render /v1/rerank
        /v1/responses /v1/responses/render /v1/score /v1/systemone /v2/embed /v2/rerank
        GET /health /ping /ready /readyz /v1/models /version
    """,
    "sglang": """
        POST /api/chat /api/generate /api/show /classify /detokenize /encode /generate /invocations
        /parse_function_call /separate_reasoning /tokenize /v1/audio/transcriptions /v1/chat/completions
        /v1/classify /v1/completions /v1/decisions /v1/detokenize /v1/embeddings /v1/messages
        /v1/messages/count_tokens /v1/rerank /v1/responses /v1/score /v1/systemone /v1/tokenize /v2/embed
        PUT /classify /encode /generate /v1/rerank
        GET / /api/tags /health /ping /ready /v1/models /v1/models/org/name
        HEAD /
    """,
    "llama-server": """
        POST /apply-template /audio/speech /audio/transcriptions /chat/completions
        /chat/completions/input_tokens /completion /completions /detokenize /embedding /embeddings /infill
        /rerank /reranking /responses /responses/input_tokens /tokenize /tts /v1/audio/speech
        /v1/audio/transcriptions /v1/chat/completions /v1/chat/completions/input_tokens /v1/completions
        /v1/embeddings /v1/messages /v1/messages/count_tokens /v1/rerank /v1/reranking /v1/responses
        /v1/responses/input_tokens /v1/systemone
        GET /health /models /props /v1/health /v1/models
    """,
    "ollama": """
        POST /api/chat /api/embed /api/embeddings /api/generate /api/show /v1/audio/transcriptions
        /v1/chat/completions /v1/completions /v1/embeddings /v1/messages /v1/responses
        GET / /api/experimental/model-recommendations /api/ps /api/status /api/tags /api/version /v1/models
        /v1/models/qwen3:8b
        HEAD / /api/tags /api/version
    """,
    "llama-swap": """
        POST /sdapi/v1/img2img /sdapi/v1/txt2img /v/chat/completions /v/completions /v/embeddings /v/messages
        /v/messages/count_tokens /v/rerank /v/reranking /v/responses /v1/images/edits /v1/images/generations
        GET /v1/audio/voices
    """,
}

# Open, but only for an object of the tenant's own.
BY_ID = """
    GET /v1/responses/resp_1 /v1/responses/resp_1/input_items
    DELETE /v1/responses/resp_1
    POST /v1/responses/resp_1/cancel /v1/chat/completions/control
"""

CLOSED = {
    "vllm": """
        POST /abort_requests /checkpoint/prepare /checkpoint/restore /collective_rpc /finish_weight_update
        /inference/v1/abort_requests /init_weight_transfer_engine /is_scaling_elastic_ep /pause /ping
        /release_kv_cache_memory /reset_encoder_cache /reset_mm_cache /reset_prefix_cache /resume
        /scale_elastic_ep /shutdown_weight_transfer_engine /sleep /start_draft_weight_update /start_profile
        /start_weight_update /stop_profile /update_weight_version /update_weights /v1/fault_tolerance/apply
        /v1/load_lora_adapter /v1/unload_lora_adapter /wake_up /weight_checker
        GET /checkpoint/status /docs /get_world_size /health_generate /inference/v1/render_fingerprint
        /is_paused /is_sleeping /kv_event_sources /load /metrics /server_info /tokenizer_info
        /v1/fault_tolerance/status /weight_info
    """,
    "sglang": """
        POST /abort_request /add_external_corpus /begin_weight_update /checkpoint/prepare /checkpoint/restore
        /close_session /configure_logging /continue_generation /destroy_weights_update_group
        /dump_expert_distribution_record /dumper/configure /end_weight_update /flush_cache /freeze_gc
        /get_weights_by_name /hicache/storage-backend/clear /init_weights_send_group_for_remote_instance
        /init_weights_update_group /load_lora_adapter /load_lora_adapter_from_tensors /open_session
        /pause_generation /pd_role_switch /plugin_weight_update /release_memory_occupation
        /remove_external_corpus /resume_memory_occupation /scale_elastic_ep /send_weights_to_remote_instance
        /set_internal_state /set_trace_level /slow_down /start_expert_distribution_record /start_profile
        /stop_expert_distribution_record /stop_profile /unload_lora_adapter /update_weight_version
        /update_weights_from_disk /update_weights_from_distributed /update_weights_from_ipc
        /update_weights_from_tensor /vertex_generate /weights_checker
        GET /checkpoint/status /close_session /configure_logging /dump_expert_distribution_record /flush_cache
        /freeze_gc /get_hicache_l3_cache_layout /get_model_info /get_remote_instance_transfer_engine_info
        /get_server_info /get_transfer_engine_info /get_weights_by_name /health_generate
        /hicache/storage-backend /is_scaling_elastic_ep /list_external_corpora /model_info /open_session
        /release_memory_occupation /remote_instance_transfer_engine_info /resume_memory_occupation
        /server_info /set_trace_level /slow_down /start_expert_distribution_record /start_profile
        /stop_expert_distribution_record /stop_profile /v1/loads /weights_checker
        PUT /hicache/storage-backend /register_transfer_engine_info /set_internal_state
        /unified-cache/external-linker
        DELETE /hicache/storage-backend /unified-cache/external-linker
    """,
    "llama-server": """
        POST /cors-proxy /lora-adapters /models /models/load /models/unload /props /slots/0 /tools
        /v1/streams/lookup
        GET /cors-proxy /lora-adapters /metrics /models/sse /slots /tools /v1/stream
        DELETE /models /v1/stream
    """,
    "ollama": """
        POST /api/blobs/sha256:00 /api/copy /api/create /api/experimental/web_fetch
        /api/experimental/web_search /api/me /api/pull /api/push /api/signout
        HEAD /api/blobs/sha256:00
        DELETE /api/delete /api/user/keys/abc
    """,
    "llama-swap": """
        POST /api/models/unload /upstream/m/tools /upstream/m/v1/chat/completions
        GET /api/captures/1 /api/events /logs /running /ui/ /unload /upstream/m/slots
    """,
    "made-up": """
        POST /v1/added_next_year /v1/chat/completions/x /v1/files
        GET /v1/added_next_year /v1/responses /v1/files
        PUT /v1/chat/completions
        OPTIONS /tokenize /tools
        DELETE /v1/models/m
        PATCH /v1/responses/resp_1
    """,
}


def walk(table):
    for word in table.split():
        if word.isupper():
            method = word
        else:
            yield method, word
