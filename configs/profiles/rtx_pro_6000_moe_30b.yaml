# Qwen3-30B-A3B, a mixture of experts, on one RTX PRO 6000, under vLLM 0.19.
# It is fitted to the kernel timings that the authors of LLMServingSim measured
# (github.com/casys-kaist/LLMServingSim, MIT licence).
# Those timings assume that experts are drawn evenly, and no run of a real server confirms them.

step_ms: 4.71
curve_ms: [[2, 4.1], [4, 8.2], [8, 14.5], [16, 23.7], [32, 32.7], [64, 37.0], [256, 41.0], [2048, 61.8]]
prefill_token_us: 0       # the curve has all of it
attention_pair_ns: 3.9
answer_us: 1.0
context_token_ns: 71.7
mixed_context_token_ns: 178

token_budget: 2048
max_running: 256
cache_tokens: 260000
block_tokens: 64
kv_bytes_per_token: 98304
