# This is the default profile of a simulated server. It models Llama-3.1-8B in bfloat16 on one H100.
#   tokenlane simulate --profile configs/profiles/h100_8b.yaml
#   tokenlane engine --simulate --profile configs/profiles/h100_8b.yaml

request_ms: 0             # the delay before a request joins the queue; it does not slow steps

# A step's time is the sum of these costs.
step_ms: 6                # once per step
prefill_token_us: 19      # per prompt token computed
attention_pair_ns: 0.8    # per prompt token computed, times the tokens before it
batch_ms: 0               # once if the batch has several requests, where a CPU switches kernels
answer_us: 6              # per request in decode
context_token_ns: 44      # per token of context that those requests read
mixed_context_token_ns: 0 # the same again, on top, in a step that also computes a prompt
# More time by the step's tokens, as [tokens, ms] from an implied [1, 0]. It is straight between the
# points, and goes on past the last at the same slope.
curve_ms: []

token_budget: 8192        # the most tokens in one step
max_running: 1024
cache_tokens: 467280
block_tokens: 256

# The size of a second cache in CPU memory, to which every prompt is written. 0 means none.
offload_tokens: 0
reload_token_us: 5        # per token reloaded from that cache

# These set the KV transfer time of a disaggregated request.
kv_bytes_per_token: 131072
link_gb_per_s: 25         # gigabytes a second into this server
