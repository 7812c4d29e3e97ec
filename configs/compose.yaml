# To start only Jaeger, for a proxy that runs on the same host:
#   docker compose -f configs/compose.yaml up -d
#   OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 tokenlane serve --backend URL
# Traces are at http://127.0.0.1:16686, and are kept in memory only.
#
# To add the proxy, two engines, Redis, Prometheus and Grafana (see docs/deployment.md):
#   TOKENLANE_ADMIN_KEY=choose-one docker compose -f configs/compose.yaml --profile stack up -d

name: tokenlane

services:
  jaeger:
    image: jaegertracing/jaeger:2.10.0
    ports:
      - 127.0.0.1:16686:16686  # UI
      - 127.0.0.1:4317:4317    # OTLP over gRPC
      - 127.0.0.1:4318:4318    # OTLP over HTTP

  proxy:
    profiles: [stack]
    build: {context: .., dockerfile: configs/Dockerfile}
    environment: [TOKENLANE_ADMIN_KEY]
    # The folder is mounted, because a mounted file misses changes that an editor saves by rename.
    volumes: ["./compose:/etc/tokenlane:ro"]
    ports: ["127.0.0.1:8080:8080"]
    # This also stops the proxy before the others, so that its streams can finish.
    depends_on: [engine, redis, jaeger]
    stop_grace_period: 75s  # more than timeouts.drain_s

  engine:
    profiles: [stack]
    build:
      context: ..
      dockerfile: configs/Dockerfile
      args: {EXTRAS: "[engine]"}
    command: [engine, HuggingFaceTB/SmolLM2-135M-Instruct, --host=0.0.0.0, --threads=1]
    volumes: ["models:/home/tokenlane"]
    deploy: {replicas: 2}

  redis:
    profiles: [stack]
    image: redis:8
    command: [redis-server, --save, ""]  # the proxy needs no persistence

  prometheus:
    profiles: [stack]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [stack]
    image: grafana/grafana:12.1.0
    environment:
      # Anyone on this host may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tokenlane.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./compose/grafana_sources.yaml:/etc/grafana/provisioning/datasources/tokenlane.yaml:ro
      - ./compose/grafana_dashboards.yaml:/etc/grafana/provisioning/dashboards/tokenlane.yaml:ro
      - ./grafana.json:/etc/grafana/dashboards/tokenlane.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  models:
