# Clients ask for `chat`, and a quarter of the conversations get the new version.

backends:
  - {url: "http://127.0.0.1:8000", models: [llama-v1]}
  - {url: "http://127.0.0.1:8001", models: [llama-v2]}

models:
  - name: chat
    targets: [{model: llama-v1, weight: 75}, {model: llama-v2, weight: 25}]
