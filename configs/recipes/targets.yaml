# All requests share one class, with these TTFT and TPOT targets.

backends:
  - {url: "http://127.0.0.1:8000"}
  - {url: "http://127.0.0.1:8001"}

classes:
  - {name: all, ttft_ms: 1000, ttft_ms_per_1k_tokens: 100, tpot_ms: 50}
