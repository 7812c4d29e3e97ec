# A second process with this config takes the port over from the first.

backends:
  - {url: "http://127.0.0.1:8000"}
  - {url: "http://127.0.0.1:8001"}

# The socket belongs in a folder that only the proxy's user can write to.
listen: {handover_socket: "${HOME}/.tokenlane.sock"}
