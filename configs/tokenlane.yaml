# A starting point. Every section is optional, and docs/configuration.md lists every key.
#   tokenlane serve --config configs/tokenlane.yaml
# Save a change, and it applies within two seconds while streams run on.

backends:
  - {name: gpu-0, url: "http://127.0.0.1:8000"}
  - {name: gpu-1, url: "http://127.0.0.1:8001"}
  # - {name: remote, url: "https://llm.example.com/team/v1", api_key: "${VLLM_API_KEY}"}

# The first class that matches wins. Output tokens are those expected, as learnt from traffic.
classes:
  - name: chat
    max_prompt_tokens: 4096
    max_output_tokens: 512
    priority: 1
    ttft_ms: 500
    tpot_ms: 40
  - name: rest
    ttft_ms: 1000
    ttft_ms_per_1k_tokens: 100
    tpot_ms: 50

# Each must agree. What they hold back waits in the queue.
admission:
  - {policy: concurrency, per_backend: 128}
  - {policy: kv_pressure, max_usage: 0.9}
  # - {policy: slo}    # under overload, refuses what would miss its targets or break others'

queue: {policy: deadline, max_waiting: 10000}

# When agents' sessions outgrow the caches, a turn that is not cached waits up to this long.
sessions: {max_wait_s: 120}

# `tokenlane policies` lists the others.
routing: {policy: slo}

# The Jaeger of compose.yaml.
tracing: {endpoint: "http://127.0.0.1:4318"}
