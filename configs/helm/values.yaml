# Built from configs/Dockerfile, and pushed to a registry of your own.
image:
  repository: tokenlane
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2
# Processes in each pod, which can use a core each. More than one need `config.redis`.
workers: 1

# The proxy's config file (docs/configuration.md). A change applies without a restart.
# Write each secret as ${NAME}, and put NAME in `envSecret`.
config:
  listen: {host: 0.0.0.0, port: 8080}
  # The chart grants the right to list and watch pods in the namespaces named here, and no other.
  discovery:
    kubernetes:
      - selector: {app: vllm}
        url: http://pod:8000
  # A pod is given the sum of these to stop, and 15 s more to send its last traces.
  timeouts:
    drain_delay_s: 10  # for load balancers to learn that it is going
    drain_s: 600
  # A Redis of your own. Without one, each replica knows only its own requests and limits.
  # redis: {url: "redis://redis:6379", password: "${REDIS_PASSWORD}"}
  log: {format: json}

# Secrets of your own, by name. The keys of the first become environment variables, and those of
# the second files in /etc/tokenlane-files, for `ca_file` and `tls_cert_file`.
envSecret: ""
filesSecret: ""

service:
  type: ClusterIP
  port: 8080
  annotations: {}

# The replicas that a node's drain may take at once.
maxUnavailable: 1

# No CPU limit, since a throttled proxy puts gaps in every stream.
resources:
  requests: {cpu: "1", memory: 1Gi}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
