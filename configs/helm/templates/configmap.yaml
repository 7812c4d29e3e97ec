apiVersion: v1
kind: ConfigMap
metadata: {{- include "tokenlane.metadata" . | nindent 2 }}
data:
  tokenlane.yaml: | {{- toYaml .Values.config | nindent 4 }}
