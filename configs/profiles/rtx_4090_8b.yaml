# Llama-3.1-8B on one RTX 4090, under vLLM 0.19.
# It is fitted to the kernel timings that the authors of LLMServingSim measured
# (github.com/casys-kaist/LLMServingSim, MIT licence).

step_ms: 16.85
curve_ms: [[16, 0.5], [64, 2.2], [128, 4.5], [256, 8.7], [2048, 165.9]]
prefill_token_us: 0       # the curve has all of it
attention_pair_ns: 5.25
answer_us: 2.0
context_token_ns: 143
mixed_context_token_ns: 201

token_budget: 2048
max_running: 256
cache_tokens: 41408
block_tokens: 64
