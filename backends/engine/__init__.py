"""The bundled inference server. Only `model/` imports torch."""
