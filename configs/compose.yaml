# Jaeger, for a proxy that runs on the same host.
#   docker compose -f configs/compose.yaml up -d
#   OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 tokenlane serve --backend URL
# Traces are at http://127.0.0.1:16686, and are kept in memory only.

services:
  jaeger:
    image: jaegertracing/jaeger:2.10.0
    ports:
      - 127.0.0.1:16686:16686  # UI
      - 127.0.0.1:4317:4317    # OTLP over gRPC
      - 127.0.0.1:4318:4318    # OTLP over HTTP
