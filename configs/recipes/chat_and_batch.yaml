# Chat keeps its target, and batch work gets the rest of the fleet.

backends:
  - {url: "http://127.0.0.1:8000"}
  - {url: "http://127.0.0.1:8001"}

tenants:
  - {name: product, keys: ["${PRODUCT_KEY}"], priority: 1}
  - {name: batch, keys: ["${BATCH_KEY}"]}

classes:
  - {name: chat, tenants: [product], ttft_ms: 500, ttft_ms_per_1k_tokens: 100, tpot_ms: 50}
  - {name: bulk, total_ms: 600000}
