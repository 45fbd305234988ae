{{/*
Prefers a node of its own for each of a role's pods, so that a lost node takes only one. It takes
(list $ ROLE). Only pods of one revision count, or a rollout could leave the new ones on one node.
*/}}
{{- define "kvrelay.spread" -}}
- topologyKey: kubernetes.io/hostname
  maxSkew: 1
  whenUnsatisfiable: ScheduleAnyway
  matchLabelKeys: [pod-template-hash]
  labelSelector:
    matchLabels:
      {{- include "kvrelay.selector" . | nindent 6 }}
{{- end }}

{{/*
The pod of any kvrelay service. Takes (list $ ROLE FOLLOWER), where a follower is a pod of a
multi-host worker other than its first, and serves nothing itself.
*/}}
{{- define "kvrelay.pod" -}}
{{- $root := first . -}}
{{- $all := $root.Values -}}
{{- $role := index . 1 -}}
{{- $follower := index . 2 -}}
{{- $own := get $all $role -}}
{{- $worker := has $role (list "prefill" "decode") -}}
{{- $port := ternary 8000 50051 (eq $role "gateway") -}}
{{- $drainSeconds := max $all.drainSeconds ($own.drainSeconds | default 0) -}}
{{- $resources := deepCopy $own.resources -}}
{{- if $own.gpu -}}
{{- $_ := merge $resources (dict "limits" (dict "nvidia.com/gpu" (div $own.tensorParallelSize $own.hosts))) -}}
{{- end -}}
{{- if $own.kvOffloadingGib -}}
{{- range $bound := list $resources.requests $resources.limits -}}
{{- if ($bound).memory -}}
{{- $_ := set $bound "memory" (include "kvrelay.addGib" (list $bound.memory (divf $own.kvOffloadingGib $own.hosts))) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $disk := $all.kvDiskCache | default dict -}}
{{- if and (or $disk.hostPath $disk.source) (not $disk.sizeGib) -}}
{{- fail "kvDiskCache has a volume and no size. Set kvDiskCache.sizeGib." -}}
{{- end -}}
{{- $hasDiskCache := and $worker $disk.sizeGib -}}
{{- /* Only its owner can read the disk cache, so each user has a folder of its own. */ -}}
{{- $user := dig "runAsUser" (dig "securityContext" "runAsUser" 10001 $own.pod) ($own.securityContext | default dict) | int -}}
{{- $diskFolder := printf "/kv-cache/user-%d" $user -}}
metadata:
  labels:
    {{- include "kvrelay.selector" (list $root $role) | nindent 4 }}
  annotations:
    {{- toYaml $own.podAnnotations | nindent 4 }}
spec:
  {{- $spec := dict "automountServiceAccountToken" false "enableServiceLinks" false "imagePullSecrets" $all.image.pullSecrets }}
  {{- $_ := set $spec "terminationGracePeriodSeconds" (add $drainSeconds 15) }}
  {{- $_ := set $spec "securityContext" (dict "runAsNonRoot" true "runAsUser" 10001 "runAsGroup" 10001 "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault")) }}
  {{- if eq $role "router" }}
  {{- $_ := set $spec "topologySpreadConstraints" (include "kvrelay.spread" (list $root $role) | fromYamlArray) }}
  {{- end }}
  {{- range $field, $value := $own.pod }}{{ $_ := set $spec $field $value }}{{ end }}
  {{- if and $hasDiskCache $disk.hostPath }}{{ $_ := unset $spec "initContainers" }}{{ end }}
  {{- toYaml $spec | nindent 2 }}
  {{- if and $hasDiskCache $disk.hostPath }}
  initContainers:
    {{- with $own.pod.initContainers }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
    - name: make-disk-cache # Kubernetes gives a node's folder to root, whatever fsGroup says.
      image: {{ $all.image.repository }}:{{ $all.image.tag }}
      imagePullPolicy: {{ $all.image.pullPolicy }}
      # A read-only or full disk must not keep the worker from starting, which logs the cause.
      command: [sh, -c, 'mkdir -p -m 700 {{ $diskFolder }} && chown {{ $user }} {{ $diskFolder }} || true']
      securityContext:
        runAsUser: 0
        runAsNonRoot: false
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL], add: [CHOWN]}
      volumeMounts: [{name: kv-cache, mountPath: /kv-cache}]
  {{- end }}
  containers:
    - name: {{ $role }}
      image: {{ required "Set image.repository to where you pushed the image of deploy/Dockerfile." $all.image.repository }}:{{ $all.image.tag }}
      imagePullPolicy: {{ $all.image.pullPolicy }}
      args:
        - {{ $role }}
        - --host=0.0.0.0
        {{- if ne $role "gateway" }}
        - --advertise-host=$(POD_IP)
        - --grpc-port={{ $port }}
        {{- end }}
        - --log-format={{ $all.logFormat }}
        - --shutdown-timeout={{ $drainSeconds }}
        {{- if and (eq $role "gateway") ($all.responseStore).ttlSeconds }}
        - --response-store-ttl={{ int $all.responseStore.ttlSeconds }}
        {{- with $all.responseStore.sizeMib }}
        - --response-store-mib={{ int . }}
        {{- end }}
        {{- end }}
        {{- if $worker }}
        - {{ printf "--model=%s" $all.model | quote }}
        {{- if $own.gpu }}
        - --device=cuda
        {{- end }}
        {{- if gt (int $own.tensorParallelSize) 1 }}
        - --tensor-parallel-size={{ $own.tensorParallelSize }}
        {{- end }}
        {{- with $own.kvOffloadingGib }}
        - --kv-offloading-size={{ . }}
        {{- end }}
        {{- if $hasDiskCache }}
        - --kv-disk-cache={{ $diskFolder }}
        - --kv-disk-cache-size={{ $disk.sizeGib }}
        {{- end }}
        {{- if gt (int $own.hosts) 1 }}
        - --nnodes={{ $own.hosts }}
        - --node-rank=$(NODE_RANK)
        - --master-addr=$(LWS_LEADER_ADDRESS)
        - --master-port=29500
        {{- end }}
        {{- end }}
        {{- range concat (ternary $all.workerArgs (list) $worker) $own.args }}
        - {{ quote . }}
        {{- end }}
      env:
        - {name: HOME, value: /tmp}
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        {{- if $all.redis.enabled }}
        {{- include "kvrelay.fromSecret" (list $root "REDIS_PASSWORD" "redis-password" false) | nindent 8 }}
        - name: KVRELAY_REDIS_URL
          value: redis://:$(REDIS_PASSWORD)@{{ include "kvrelay.name" $root }}-redis:6379
        {{- else }}
        {{- include "kvrelay.fromSecret" (list $root "KVRELAY_REDIS_URL" "redis-url" false) | nindent 8 }}
        {{- end }}
        {{- if ne $role "gateway" }}
        {{- include "kvrelay.fromSecret" (list $root "KVRELAY_CLUSTER_TOKEN" "cluster-token" false) | nindent 8 }}
        {{- end }}
        {{- if $worker }}
        {{- include "kvrelay.fromSecret" (list $root "HF_TOKEN" "hf-token" true) | nindent 8 }}
        {{- if gt (int $own.hosts) 1 }}
        - name: NODE_RANK
          valueFrom:
            fieldRef:
              fieldPath: metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']
        {{- end }}
        {{- else }}
        {{- include "kvrelay.fromSecret" (list $root "KVRELAY_API_KEY" "api-key" false) | nindent 8 }}
        {{- end }}
        {{- with $own.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if $follower }}
      lifecycle: # The first pod drains, and this one exits with it.
        preStop: {exec: {command: [sleep, "{{ add $drainSeconds 5 }}"]}}
      {{- else }}
      ports:
        - {name: {{ ternary "http" "grpc" (eq $role "gateway") }}, containerPort: {{ $port }}}
      {{- if eq $role "gateway" }}
      startupProbe: {httpGet: {path: /health, port: {{ $port }}}, periodSeconds: 2, failureThreshold: 60}
      livenessProbe: {httpGet: {path: /health, port: {{ $port }}}, timeoutSeconds: 10}
      readinessProbe: {httpGet: {path: /ready, port: {{ $port }}}, timeoutSeconds: 10, periodSeconds: 5}
      {{- else }}
      {{- if $worker }}
      {{- /* Routers refuse new weights until most workers have them, so a rollout cannot wait for a router to accept the worker. */}}
      readinessProbe: {grpc: {port: {{ $port }}, service: loaded}, timeoutSeconds: 10, periodSeconds: 5}
      startupProbe: {grpc: {port: {{ $port }}, service: loaded}, timeoutSeconds: 4, periodSeconds: 5, failureThreshold: {{ div $all.startupSeconds 5 }}}
      {{- else }}
      readinessProbe: {grpc: {port: {{ $port }}}, timeoutSeconds: 10, periodSeconds: 5}
      startupProbe: {grpc: {port: {{ $port }}, service: alive}, timeoutSeconds: 2, periodSeconds: 2, failureThreshold: 60}
      {{- end }}
      livenessProbe: {grpc: {port: {{ $port }}, service: alive}, timeoutSeconds: 10}
      {{- end }}
      {{- if not $worker }}
      lifecycle: # New connections keep coming until the Service has dropped this pod.
        preStop: {exec: {command: [sleep, "5"]}}
      {{- end }}
      {{- end }}
      resources:
        {{- toYaml $resources | nindent 8 }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        {{- $confined := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
        {{- toYaml (mergeOverwrite $confined ($own.securityContext | default dict)) | nindent 8 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $worker }}
        - {name: shm, mountPath: /dev/shm}
        - {name: models, mountPath: /models}
        {{- end }}
        {{- if $hasDiskCache }}
        - {name: kv-cache, mountPath: /kv-cache}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- if $worker }}
    - {name: shm, emptyDir: {medium: Memory}}
    - name: models
      {{- if $all.modelVolume.source }}
      {{- toYaml $all.modelVolume.source | nindent 6 }}
      {{- else if $all.modelVolume.size }}
      persistentVolumeClaim: {claimName: {{ include "kvrelay.name" $root }}-models}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- end }}
    {{- if $hasDiskCache }}
    - name: kv-cache
      {{- include "kvrelay.diskCacheVolume" $disk | nindent 6 }}
    {{- end }}
{{- end }}
