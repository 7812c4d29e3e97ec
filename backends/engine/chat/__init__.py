"""How chat models write tool calls and reasoning: what to tell them, and how to read them."""
