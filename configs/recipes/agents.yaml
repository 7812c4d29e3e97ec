# Coding agents. The default policies keep their sessions in the caches.

backends:
  - {url: "http://127.0.0.1:8000"}
  - {url: "http://127.0.0.1:8001"}

# A turn may wait for cache room, and a load balancer would drop a silent stream meanwhile.
timeouts: {heartbeat_s: 15}
