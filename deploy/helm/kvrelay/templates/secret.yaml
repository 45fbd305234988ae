{{- with .Values.secrets }}
{{- if and .existingSecret (or .apiKey .hfToken .redisUrl) }}
{{- fail "With secrets.existingSecret, the key, the token and the URL belong in that Secret." }}
{{- end }}
{{- if not .existingSecret }}
{{- if eq $.Values.redis.enabled (not (empty .redisUrl)) }}
{{- fail "Either leave redis.enabled on, or turn it off and give secrets.redisUrl." }}
{{- end }}
{{- /* An upgrade keeps the secrets that were generated before, or old and new pods would refuse each other. */}}
{{- $kept := (lookup "v1" "Secret" $.Release.Namespace (include "kvrelay.secret" $)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "kvrelay.secret" $ }}
data:
  {{- range $key, $given := dict "api-key" .apiKey "cluster-token" "" "redis-password" "" }}
  {{ $key }}: {{ b64enc $given | default (get $kept $key) | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
  {{- range $key, $given := dict "hf-token" .hfToken "redis-url" .redisUrl }}
  {{- if $given }}
  {{ $key }}: {{ b64enc $given | quote }}
  {{- end }}
  {{- end }}
{{- end }}
{{- end }}
