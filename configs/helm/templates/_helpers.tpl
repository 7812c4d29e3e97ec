{{- define "tokenlane.name" -}}
{{- contains "tokenlane" .Release.Name | ternary .Release.Name (printf "%s-tokenlane" .Release.Name) -}}
{{- end }}

{{- define "tokenlane.selector" -}}
app.kubernetes.io/name: tokenlane
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tokenlane.labels" -}}
{{ include "tokenlane.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "tokenlane.metadata" -}}
name: {{ include "tokenlane.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "tokenlane.labels" . | nindent 2 }}
{{- end }}

{{/* The namespaces whose pods the proxy watches with its own account, as a JSON list. */}}
{{- define "tokenlane.watched" -}}
{{- $namespaces := list }}
{{- range (.Values.config.discovery).kubernetes }}
  {{- if not .kubeconfig }}
    {{- $namespaces = append $namespaces (.namespace | default $.Release.Namespace) }}
  {{- end }}
{{- end }}
{{- has "*" $namespaces | ternary (list "*") (uniq $namespaces) | toJson }}
{{- end }}
