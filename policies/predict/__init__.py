"""What traffic teaches about the future: the cost model, and prompt and output lengths."""
