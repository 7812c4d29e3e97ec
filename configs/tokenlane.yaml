# Copy this file to start. Every section is optional, and docs/configuration.md lists every key.
#   tokenlane serve --config configs/tokenlane.yaml
# A saved change applies within two seconds, without interrupting streams.

backends:
  - {name: gpu-0, url: "http://127.0.0.1:8000"}
  - {name: gpu-1, url: "http://127.0.0.1:8001"}
  # - {name: remote, url: "https://llm.example.com/team/v1", api_key: "${VLLM_API_KEY}"}

# Classes set latency targets, and a request belongs to the first class that it matches.
# max_output_tokens is compared with the expected output length, which is learnt from traffic.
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

# A request runs only when every admission policy allows it. Until then it waits in the queue.
admission:
  - {policy: concurrency, per_backend: 128}
  - {policy: kv_pressure, max_usage: 0.9}
  # - {policy: slo}    # sheds requests that would miss their targets or make others miss

queue: {policy: deadline, max_waiting: 10000}

# When agents' sessions outgrow the caches, an uncached turn waits for room up to this long.
sessions: {max_wait_s: 120}

# The routing policy picks the backend. `tokenlane policies` lists the alternatives.
routing: {policy: slo}

# This sends traces to the Jaeger that compose.yaml starts. Remove it if you run no collector.
tracing: {endpoint: "http://127.0.0.1:4318"}
