# A prefill pool and a decode pool. docs/disaggregation.md says how to start such backends.
#   tokenlane serve --config configs/disaggregated.yaml

backends:
  - {name: prefill-0, url: "http://127.0.0.1:8001", role: prefill}
  - {name: decode-0, url: "http://127.0.0.1:8002", role: decode}

# A tight TPOT target is what makes a split worth its transfer.
classes:
  - {name: all, ttft_ms: 1000, ttft_ms_per_1k_tokens: 100, tpot_ms: 10}

disaggregation:
  mode: auto    # `always` splits all that it can, and `never` ignores the roles
  # prefill_routing: {policy: prefix_load}    # each pool has the policy of `routing` by default
