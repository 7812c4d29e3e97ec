# Build the image from configs/Dockerfile, and push it to your own registry.
image:
  repository: tokenlane
  tag: ""  # defaults to the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The default is 2 with `config.redis`, and else 1, since each replica would apply every limit alone.
replicas: null
# The number of processes in each pod. Each can use one core. Above 1, set `config.redis`.
workers: 1

# This is the proxy's config file (docs/configuration.md). Most changes apply without a restart.
# Write each secret as ${NAME}, and put NAME in `envSecret`.
config:
  listen: {host: 0.0.0.0, port: 8080}
  # The chart grants the right to list and watch pods in the namespaces named here, and no other.
  discovery:
    kubernetes:
      - selector: {app: vllm}
        url: http://pod:8000
  # A pod's grace period is the sum of these, plus 15 s to send its last traces.
  timeouts:
    drain_delay_s: 10  # time for load balancers to drop the pod
    drain_s: 600
  # Point this at your own Redis. It lets several replicas schedule as one.
  # redis: {url: "redis://redis:6379", password: "${REDIS_PASSWORD}"}
  log: {format: json}

# These name your own Secrets. The keys of envSecret become environment variables. Those of
# filesSecret become files in /etc/tokenlane-files, for `ca_file` and `tls_cert_file`.
envSecret: ""
filesSecret: ""

service:
  type: ClusterIP
  port: 8080
  annotations: {}

# The most pods that draining a node may take down at once.
maxUnavailable: 1

# There is no CPU limit, because a throttled proxy stalls every stream.
resources:
  requests: {cpu: "1", memory: 1Gi}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
