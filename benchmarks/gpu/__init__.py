"""The whole product on one GPU, in one command. docs/engine.md describes it."""
