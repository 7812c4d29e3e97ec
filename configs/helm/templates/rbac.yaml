apiVersion: v1
kind: ServiceAccount
metadata: {{- include "tokenlane.metadata" . | nindent 2 }}
{{- range $namespace := include "tokenlane.watched" . | fromJsonArray }}
{{- $kind := eq $namespace "*" | ternary "ClusterRole" "Role" }}
{{- /* The name includes the namespace, because releases of one name may watch the same pods. */}}
{{- $name := printf "%s.%s" (include "tokenlane.name" $) $.Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace | quote }}
  {{- end }}
  labels: {{- include "tokenlane.labels" $ | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace | quote }}
  {{- end }}
  labels: {{- include "tokenlane.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "tokenlane.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
