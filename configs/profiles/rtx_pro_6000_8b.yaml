# Llama-3.1-8B on one RTX PRO 6000, under vLLM 0.19.
# It is fitted to the kernel timings that the authors of LLMServingSim measured
# (github.com/casys-kaist/LLMServingSim, MIT licence).

step_ms: 11.19
curve_ms: [[16, 0.1], [128, 1.6], [256, 3.9], [512, 12.2], [2048, 66.7]]
prefill_token_us: 0       # the curve has all of it
attention_pair_ns: 2.58
answer_us: 0.5
context_token_ns: 93
mixed_context_token_ns: 80

token_budget: 2048
max_running: 256
cache_tokens: 530000
block_tokens: 64
