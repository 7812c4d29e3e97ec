# A second process with this config takes the port over from the first.

backends:
  - {url: "http://127.0.0.1:8000"}
  - {url: "http://127.0.0.1:8001"}

# In production, put the socket in a folder that only the proxy's user can write to.
listen: {handover_socket: /tmp/tokenlane.sock}
