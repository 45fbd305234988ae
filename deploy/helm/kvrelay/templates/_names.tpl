{{/* The name leaves room for a role, and for the suffixes that a LeaderWorkerSet's pods get. */}}
{{- define "kvrelay.name" -}}
{{- $name := ternary .Release.Name (printf "%s-kvrelay" .Release.Name) (contains "kvrelay" .Release.Name) -}}
{{- if gt (len $name) 36 -}}
{{- printf "%s-%s" (trunc 29 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{- define "kvrelay.secret" -}}
{{ .Values.secrets.existingSecret | default (include "kvrelay.name" .) }}
{{- end }}

{{/* This template and the next take (list $ ROLE). */}}
{{- define "kvrelay.selector" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "kvrelay.metadata" -}}
metadata:
  name: {{ include "kvrelay.name" (first .) }}-{{ last . }}
  labels:
    {{- include "kvrelay.selector" . | nindent 4 }}
{{- end }}

{{/* An environment variable from the Secret. It takes (list $ VARIABLE KEY OPTIONAL). */}}
{{- define "kvrelay.fromSecret" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ include "kvrelay.secret" (first .) }}
      key: {{ index . 2 }}
      optional: {{ index . 3 }}
{{- end }}
