# yaml-language-server: $schema=headway.schema.json
version: 1

backends:
  - url: http://127.0.0.1:11434
    name: gpu-a

tenants:
  - name: chat
    class: interactive
    weight: 3
    keys:
      - key: "${CHAT_KEY}"
        delegate: true  # Open WebUI: each person gets a share of their own
  - name: etl
    class: batch
    keys: ["${ETL_KEY}"]
    max_queue_share: 0.5
  - name: ops
    admin: true
    keys: ["${OPS_KEY}"]

rules:
  # Indexing documents is bulk work; embedding one query is not.
  - {class: batch, path: "*/embed*", min_prompt_tokens: 512}
