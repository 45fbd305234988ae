{{- range $role, $port := dict "gateway" 8000 "router" 50051 }}
---
apiVersion: v1
kind: Service
{{ include "kvrelay.metadata" (list $ $role) }}
spec:
  type: {{ (get $.Values $role).serviceType }}
  selector:
    {{- include "kvrelay.selector" (list $ $role) | nindent 4 }}
  ports:
    - {name: {{ ternary "http" "grpc" (eq $role "gateway") }}, port: {{ $port }}}
{{- end }}
{{- /* The Service above drops every gateway while no decode worker is ready, which is when metrics matter most. */}}
---
apiVersion: v1
kind: Service
{{ include "kvrelay.metadata" (list $ "metrics") }}
spec:
  publishNotReadyAddresses: true
  selector:
    {{- include "kvrelay.selector" (list $ "gateway") | nindent 4 }}
  ports:
    - {name: http, port: 8000}
{{- if .Values.serviceMonitor.enabled }}
{{- $address := printf "%s-metrics.%s.svc:8000" (include "kvrelay.name" .) .Release.Namespace }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "kvrelay.metadata" (list $ "metrics") }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "kvrelay.selector" (list $ "metrics") | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "kvrelay.secret" . }}, key: api-key}
      # Each gateway reports the whole cluster. Prometheus scrapes identical targets only once.
      relabelings:
        - {action: replace, targetLabel: __address__, replacement: {{ quote $address }}}
        - {action: labeldrop, regex: pod|container|node}
{{- end }}
