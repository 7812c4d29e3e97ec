# The same targets for all; the classes only split the table by prompt length.
classes:
  - {name: short, max_prompt_tokens: 4095, ttft_ms: 1000, ttft_ms_per_1k_tokens: 100, tpot_ms: 50}
  - {name: medium, max_prompt_tokens: 32767, ttft_ms: 1000, ttft_ms_per_1k_tokens: 100, tpot_ms: 50}
  - {name: long, ttft_ms: 1000, ttft_ms_per_1k_tokens: 100, tpot_ms: 50}

# As often as llm-d reads it, whose scorers go by nothing else.
health: {metrics_interval_s: 0.05}
