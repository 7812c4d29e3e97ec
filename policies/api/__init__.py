"""What a policy sees and returns. The `tokenlane` package exports all of it."""
