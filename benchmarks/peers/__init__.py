"""What forwarding costs in Headway, nginx, vllm-router and LiteLLM."""
