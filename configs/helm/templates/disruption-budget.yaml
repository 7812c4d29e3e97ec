apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tokenlane.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  # With no backend up, no replica is ready, and that must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tokenlane.selector" . | nindent 6 }}
