# This matches vllm-router's --policy cache_aware --max-concurrent-requests 256 --queue-size 100.

backends:
  - {url: "http://127.0.0.1:8000"}
  - {url: "http://127.0.0.1:8001"}

routing: {policy: cache_aware}
admission:
  - {policy: concurrency, limit: 256}
queue: {policy: fifo, max_waiting: 100}
