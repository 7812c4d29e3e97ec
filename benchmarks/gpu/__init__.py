"""The whole product on one GPU, in one command. docs/gpu.md describes it."""
