{{- range $role := list "gateway" "router" "prefill" "decode" }}
{{- $own := get $.Values $role }}
{{- $hosts := int ($own.hosts | default 1) }}
{{- if mod ($own.tensorParallelSize | default 1) $hosts }}
{{- fail (printf "%s.hosts (%d) must divide %s.tensorParallelSize (%v)." $role $hosts $role $own.tensorParallelSize) }}
{{- end }}
{{- $kind := ternary "LeaderWorkerSet" "Deployment" (gt $hosts 1) }}
{{- $apiVersion := ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" (gt $hosts 1) }}
{{- $scaled := dig "autoscaling" "enabled" false $own }}
{{- $rolling := ternary "{maxSurge: 1, maxUnavailable: 0}" "{maxSurge: 0, maxUnavailable: 1}" (dig "surge" true $own) }}
---
apiVersion: {{ $apiVersion }}
kind: {{ $kind }}
{{ include "kvrelay.metadata" (list $ $role) }}
spec:
  {{- if not $scaled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  {{- if gt $hosts 1 }}
  startupPolicy: LeaderCreated # The first pod is ready only once the others have joined.
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ $rolling }}
  leaderWorkerTemplate:
    size: {{ $hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      {{- include "kvrelay.pod" (list $ $role false) | nindent 6 }}
    workerTemplate:
      {{- include "kvrelay.pod" (list $ $role true) | nindent 6 }}
  {{- else }}
  {{- if hasKey $own "hosts" }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds 600 }}
  {{- end }}
  minReadySeconds: 10 # Routers and Services need time to find a new pod before an old one stops.
  strategy:
    rollingUpdate: {{ $rolling }}
  selector:
    matchLabels:
      {{- include "kvrelay.selector" (list $ $role) | nindent 6 }}
  template:
    {{- include "kvrelay.pod" (list $ $role false) | nindent 4 }}
  {{- end }}
{{- if dig "disruptionBudget" "enabled" true $own }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "kvrelay.metadata" (list $ $role) }}
spec:
  maxUnavailable: {{ dig "disruptionBudget" "maxUnavailable" 1 $own }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvrelay.selector" (list $ $role) | nindent 6 }}
{{- end }}
{{- if $scaled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "kvrelay.metadata" (list $ $role) }}
spec:
  scaleTargetRef:
    apiVersion: {{ $apiVersion }}
    kind: {{ $kind }}
    name: {{ include "kvrelay.name" $ }}-{{ $role }}
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    - type: External # The series are summed, and divided among the replicas.
      external:
        metric:
          name: {{ get (dict "gateway" "kvrelay_requests_open" "prefill" "kvrelay_worker_waiting" "decode" "kvrelay_worker_running") $role }}
          selector:
            matchLabels:
              service: {{ include "kvrelay.name" $ }}-metrics
              {{- if ne $role "gateway" }}
              role: {{ $role }}
              {{- end }}
        target:
          type: AverageValue
          averageValue: {{ quote $own.autoscaling.target }}
{{- end }}
{{- end }}
