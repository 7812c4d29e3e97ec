# This config has a prefill pool and a decode pool, which docs/disaggregation.md explains.
#   tokenlane serve --config configs/disaggregated.yaml

backends:
  - {name: prefill-0, url: "http://127.0.0.1:8001", role: prefill}
  - {name: decode-0, url: "http://127.0.0.1:8002", role: decode}

# Disaggregation is worth its KV transfer mainly when the TPOT target is tight.
classes:
  - {name: all, ttft_ms: 1000, ttft_ms_per_1k_tokens: 100, tpot_ms: 10}

disaggregation:
  mode: auto    # `always` disaggregates every eligible request, and `never` ignores the roles
  # prefill_routing: {policy: prefix_load}    # both pools use the `routing` policy by default
