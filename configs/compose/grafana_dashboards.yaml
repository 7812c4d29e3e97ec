apiVersion: 1

providers:
  - name: tokenlane
    type: file
    options: {path: /etc/grafana/dashboards}
