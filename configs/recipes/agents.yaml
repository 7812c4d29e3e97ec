# The default policies keep coding agents' sessions in the KV caches, so none is set here.

backends:
  - {url: "http://127.0.0.1:8000"}
  - {url: "http://127.0.0.1:8001"}

# A turn may wait for cache room. Heartbeats stop a load balancer from dropping its silent stream.
timeouts: {heartbeat_s: 15}
