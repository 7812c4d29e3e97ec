# Targets that suit the model of small_model.py on one CPU thread.
classes:
  - {name: all, ttft_ms: 500, ttft_ms_per_1k_tokens: 500, tpot_ms: 40}
