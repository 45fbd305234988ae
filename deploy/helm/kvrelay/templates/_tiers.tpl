{{/* Adds GiB to a quantity of memory, such as 3Gi or 500M. It takes (list QUANTITY GIB). */}}
{{- define "kvrelay.addGib" -}}
{{- $quantity := toString (first .) -}}
{{- $unit := regexFind "[A-Za-z]*$" $quantity -}}
{{- $unitBytes := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- if not (hasKey $unitBytes $unit) -}}
{{- fail (printf "kvOffloadingGib cannot be added to the memory %s. Give that in Mi or Gi." $quantity) -}}
{{- end -}}
{{- $bytes := mulf (trimSuffix $unit $quantity) (get $unitBytes $unit) -}}
{{- addf (divf $bytes 1048576) (mulf (last .) 1024) | ceil | int64 }}Mi
{{- end }}

{{/* The volume of the disk tier. It takes .Values.kvDiskCache. */}}
{{- define "kvrelay.diskCacheVolume" -}}
{{- if and .hostPath .source -}}
{{- fail "Give either kvDiskCache.hostPath or kvDiskCache.source." -}}
{{- else if .hostPath -}}
hostPath: {path: {{ quote .hostPath }}, type: DirectoryOrCreate}
{{- else if .source -}}
{{- toYaml .source -}}
{{- else -}}
emptyDir: {}
{{- end -}}
{{- end }}
