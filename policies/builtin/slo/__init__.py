"""The `slo` policies, which decide by what a request would cost in missed targets."""
