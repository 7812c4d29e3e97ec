"""What work costs on each backend, learnt from traffic, and what each is doing now."""
