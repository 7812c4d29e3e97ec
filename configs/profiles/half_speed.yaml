# An invented server, half as fast as the default and with half its cache, for mixed fleets.

step_ms: 12
prefill_token_us: 38
attention_pair_ns: 1.6
answer_us: 12
context_token_ns: 88
cache_tokens: 233640
