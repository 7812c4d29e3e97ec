{{- if and (gt (int .Values.workers) 1) (not .Values.config.redis) }}
{{- fail "more than one worker needs config.redis" }}
{{- end }}
{{- $listen := .Values.config.listen }}
{{- $timeouts := .Values.config.timeouts }}
{{- $scheme := empty $listen.tls_cert_file | ternary "HTTP" "HTTPS" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tokenlane.metadata" . | nindent 2 }}
spec:
  replicas: {{ kindIs "invalid" .Values.replicas | ternary (empty .Values.config.redis | ternary 1 2) .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{- include "tokenlane.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenlane.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        {{- /* The rest of the config is reloaded, so only these parts replace the pods. */}}
        checksum/config: {{ pick .Values.config "listen" "redis" | toJson | sha256sum | quote }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ $listen.port | quote }}
        prometheus.io/scheme: {{ lower $scheme }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "tokenlane.name" . }}
      automountServiceAccountToken: {{ ne (include "tokenlane.watched" .) "[]" }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ addf $timeouts.drain_delay_s $timeouts.drain_s 15 | ceil | int }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: proxy
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --config=/etc/tokenlane/tokenlane.yaml
            - --workers={{ .Values.workers }}
          {{- with .Values.envSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: proxy, containerPort: {{ $listen.port }}}
          startupProbe:
            httpGet: {path: /health, port: proxy, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /ready, port: proxy, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
          # This probe is lenient, because a busy proxy answers late and a restart cuts every stream.
          livenessProbe:
            httpGet: {path: /health, port: proxy, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The folder is mounted, because the kubelet never updates a single mounted file.
            - {name: config, mountPath: /etc/tokenlane, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.filesSecret }}
            - {name: files, mountPath: /etc/tokenlane-files, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "tokenlane.name" . }}}
        - name: tmp
          emptyDir: {}
        {{- with .Values.filesSecret }}
        - name: files
          secret: {secretName: {{ quote . }}}
        {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tokenlane.selector" . | nindent 14 }}
      {{- range $key, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{ $key }}: {{- toYaml $value | nindent 8 }}
      {{- end }}
      {{- end }}
