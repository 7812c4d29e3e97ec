# Targets that suit SmolLM2-135M on one CPU thread.
classes:
  - {name: short, max_prompt_tokens: 200, ttft_ms: 2000, ttft_ms_per_1k_tokens: 10000, tpot_ms: 300}
  - {name: long, ttft_ms: 2000, ttft_ms_per_1k_tokens: 10000, tpot_ms: 300}
