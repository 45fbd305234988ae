{{- define "kvrelay.pods" -}}
podSelector:
  matchLabels:
    app.kubernetes.io/name: kvrelay
    app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
  matchExpressions:
    - {key: app.kubernetes.io/component, operator: In, values: {{ toJson (rest .) }}}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
# A UCX port gives write access to its worker's memory. UCX and the ranks choose their own ports,
# so workers accept each other on every port. Other pods can reach only the gRPC port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvrelay.metadata" (list $ "workers") }}
spec:
  {{- include "kvrelay.pods" (list $ "prefill" "decode") | nindent 2 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - {{- include "kvrelay.pods" (list $ "prefill" "decode") | nindent 10 }}
    - from:
        - {{- include "kvrelay.pods" (list $ "router") | nindent 10 }}
      ports: [{port: 50051}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvrelay.metadata" (list $ "redis") }}
spec:
  {{- include "kvrelay.pods" (list $ "redis") | nindent 2 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - {{- include "kvrelay.pods" (list $ "gateway" "router" "prefill" "decode") | nindent 10 }}
      ports: [{port: 6379}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvrelay.metadata" (list $ "clients") }}
spec:
  {{- include "kvrelay.pods" (list $ "gateway" "router") | nindent 2 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
      {{- with .Values.networkPolicy.clients }}
      from:
        - {{- include "kvrelay.pods" (list $ "gateway") | nindent 10 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
