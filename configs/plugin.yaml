# This config routes with the policy in plugins/overflow.py. That path is relative to this file.

backends:
  - {name: owned, url: "http://127.0.0.1:8000"}
  - {name: rented, url: "http://127.0.0.1:8001", labels: {tier: overflow}}

routing:
  policy: ./plugins/overflow.py:Overflow
  max_load: 32
