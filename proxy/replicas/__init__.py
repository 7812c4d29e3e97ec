"""Several proxies that schedule as one, by what they tell each other through Redis."""
