# To use these alert rules, list this file under `rule_files` in Prometheus's config.

groups:
  - name: tokenlane
    rules:
      - alert: TokenlaneMissingTargets
        expr: >
          sum by (class) (rate(tokenlane_good_requests_total[5m]))
          / sum by (class) (rate(tokenlane_judged_requests_total[5m])) < 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of {{ $labels.class }} is within target."
          description: "`tokenlane report` on the records names the cause."

      - alert: TokenlaneErrors
        expr: >
          sum(rate(tokenlane_requests_total{outcome=~"backend_error|timeout|no_backend|proxy_error"}[5m]))
          / sum(rate(tokenlane_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."

      - alert: TokenlaneNoBackend
        # An empty fleet has no tokenlane_backend_up series, so this uses one that always exists.
        expr: count by (instance) (tokenlane_config_current) unless on (instance) tokenlane_backend_up == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no backend that is up."

      - alert: TokenlaneBackendOut
        expr: tokenlane_backend_up == 0 or max_over_time(tokenlane_backend_ejected[2m]) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} is down or keeps being ejected."

      - alert: TokenlaneSessionsOutgrowCaches
        expr: sum(increase(tokenlane_room_waits_at_bound_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Turns wait for cache room for all of sessions.max_wait_s, so the fleet needs more cache."

      - alert: TokenlaneConfigRefused
        expr: tokenlane_config_current == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses its config file, and would not start with it."

      - alert: TokenlaneWithoutRedis
        expr: tokenlane_redis_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} schedules alone, on a share of each limit."

      - alert: TokenlaneDiscoveryFailing
        expr: tokenlane_discovery_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The backends of {{ $labels.source }} may be out of date; /admin/status has the error."

      - alert: TokenlaneSaturated
        expr: avg_over_time(tokenlane_saturated[5m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU, and is adding latency itself."

      - alert: TokenlanePolicyFailing
        expr: rate(tokenlane_policy_errors_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The policy {{ $labels.policy }} fails, so requests go on without it."

      - alert: TokenlaneLosingTraces
        expr: rate(tokenlane_traces_total{result!="exported"}[5m]) > 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} cannot export its traces."
