# This invented server has half the speed and half the cache of the default. Use it in mixed fleets.

step_ms: 12
prefill_token_us: 38
attention_pair_ns: 1.6
answer_us: 12
context_token_ns: 88
cache_tokens: 233640
