"""The terms that a page explains where they first appear."""

# A definition uses only the terms that come after it.
TERMS = {
    "good": "Served whole, and within the targets of its class.",
    "class": "A group of requests that the config gives the same targets and priority.",
    "TTFT": "Time to first token, from a request's arrival at the proxy.",
    "TPOT": "Time per output token: the mean time between the tokens of an answer.",
    "stall": "One of an answer's five longest gaps, if over 100 ms and 3 times its median gap.",
    "gap": "The time between two events of a streamed answer.",
    "hand-over": "The move of a request's KV cache from its prefill backend to its decode backend.",
    "pool": "The backends that do only prefill, or only decode.",
    "prefill": "The computing of a prompt, before the first token.",
    "decode": "The making of an answer, one token in each step of the engine.",
    "token budget": "The most tokens that an engine computes in one step.",
    "slot": "A place among the requests that an engine may run at once.",
    "pre-empted": "Set aside by the engine in mid-answer, for want of room in its KV cache.",
    "session": "One conversation, such as a coding agent's. Each request in it is a turn.",
    "users warm": "A user is warm while the session's history is still in a backend's KV cache.",
    "KV cache": "An engine's memory of computed tokens. A prompt found there needs no computing.",
    "replay": "The recorded requests, run again on a simulation of the recorded fleet.",
    "warm-up": "The start of the run, which the verdict leaves out. The rest is the steady state.",
    "p95": "The value that 95% of requests stay within. Likewise p50, the median, and p99.",
    "concurrency": "The mean number of requests that were open at once.",
    "tenant": "A team or an application with keys of its own.",
    "transport": "The time on the network and in the server's API, outside the engine.",
    "95% interval": "The range in which the true difference probably lies, given the runs' noise.",
}
