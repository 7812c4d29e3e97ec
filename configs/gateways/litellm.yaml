# LiteLLM in front of Tokenlane. Add your database and keys as you have them.
model_list:
  - model_name: llama-v1
    litellm_params:
      model: hosted_vllm/llama-v1
      api_base: http://127.0.0.1:8080/v1
      api_key: os.environ/TOKENLANE_GATEWAY_KEY
      max_retries: 0

litellm_settings:
  callbacks: [tokenlane_headers.callback]

# Tokenlane has already retried on other backends, and its 429 means that the client should wait.
router_settings:
  num_retries: 0
  disable_cooldowns: true

general_settings:
  # Without this, a request that is not streamed runs on after its client has left.
  cancel_on_disconnect: true
