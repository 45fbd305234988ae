{{- if .Values.redis.enabled }}
# Redis keeps nothing on disk, because the services write everything again after it restarts.
apiVersion: apps/v1
kind: Deployment
{{ include "kvrelay.metadata" (list $ "redis") }}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two pods at once would split the directory.
  selector:
    matchLabels:
      {{- include "kvrelay.selector" (list $ "redis") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvrelay.selector" (list $ "redis") | nindent 8 }}
    spec:
      {{- $spec := dict "automountServiceAccountToken" false "enableServiceLinks" false "imagePullSecrets" .Values.image.pullSecrets }}
      {{- $_ := set $spec "securityContext" (dict "runAsNonRoot" true "runAsUser" 999 "seccompProfile" (dict "type" "RuntimeDefault")) }}
      {{- range $field, $value := .Values.redis.pod }}{{ $_ := set $spec $field $value }}{{ end }}
      {{- toYaml $spec | nindent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image }}
          command: [redis-server, --save, "", --requirepass, $(REDIS_PASSWORD)]
          env:
            {{- include "kvrelay.fromSecret" (list $ "REDIS_PASSWORD" "redis-password" false) | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: 6379}}
          resources:
            {{- toYaml .Values.redis.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
{{ include "kvrelay.metadata" (list $ "redis") }}
spec:
  selector:
    {{- include "kvrelay.selector" (list $ "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379}
{{- end }}
