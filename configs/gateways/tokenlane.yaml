# Tokenlane behind a gateway. Each of the gateway's teams becomes a tenant.
backends:
  - url: http://127.0.0.1:8000
  - url: http://127.0.0.1:8001
auth:
  gateway_keys: ["${TOKENLANE_GATEWAY_KEY}"]
# List a team only to give it a priority, a weight or its own models.
tenants:
  - {name: product, priority: 1}
