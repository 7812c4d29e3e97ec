apiVersion: v1
kind: Service
metadata: {{- include "tokenlane.metadata" . | nindent 2 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tokenlane.selector" . | nindent 4 }}
  ports:
    - name: {{ empty .Values.config.listen.tls_cert_file | ternary "http" "https" }}
      port: {{ .Values.service.port }}
      targetPort: proxy
