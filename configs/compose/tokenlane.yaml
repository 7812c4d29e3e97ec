# This configures the proxy in ../compose.yaml. A saved change applies within two seconds.

listen: {host: 0.0.0.0}

# Compose gives the name one address for each engine, so `--scale engine=3` adds a backend.
discovery:
  dns:
    - {name: engine, url: "http://engine:8000"}

# One process needs no Redis, but this lets you add replicas or `--workers`.
redis: {url: "redis://redis:6379"}

tracing: {endpoint: "http://jaeger:4318"}
admin: {key: "${TOKENLANE_ADMIN_KEY}"}
timeouts: {drain_s: 60}
