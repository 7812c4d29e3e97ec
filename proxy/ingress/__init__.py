"""Takes a request in: authentication, and reading and inspecting its body."""
