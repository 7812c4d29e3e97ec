# The default policies keep coding agents' sessions in the KV caches, so none is set here.

backends:
  - {url: "http://127.0.0.1:8000"}
  - {url: "http://127.0.0.1:8001"}
