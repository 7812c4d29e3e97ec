# A simulated server. These are the defaults, which model Llama-3.1-8B in bfloat16 on one H100.
#   tokenlane simulate --profile configs/profiles/h100_8b.yaml
#   tokenlane engine --simulate --profile configs/profiles/h100_8b.yaml

request_ms: 0             # before a request reaches the queue, while steps go on

# A step takes the sum of these.
step_ms: 6
prefill_token_us: 19      # for each prompt token that it computes
attention_pair_ns: 0.8    # for each of those, times the tokens before it
batch_ms: 0               # once, with two requests or more: a CPU changes kernels there
answer_us: 6              # for each running answer
context_token_ns: 44      # for each token that those answers read

token_budget: 8192        # tokens in one step
max_running: 1024
cache_tokens: 467280
block_tokens: 256

# A second cache in CPU memory, which every prompt is written through to. 0 means none.
offload_tokens: 0
reload_token_us: 5        # for each token that comes back from it

# For a request whose prefill and decode are split.
kv_bytes_per_token: 131072
link_gb_per_s: 25         # gigabytes a second into this server
