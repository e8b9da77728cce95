{{/* The benchmark's spec, as JSON with sorted keys. */}}
{{- define "compare.spec" -}}
{{- $targets := list }}
{{- range $name, $pool := .Values.pools }}
{{- $engine := $pool.engine | default "vllm" }}
{{- $server := dict }}
{{- range $layer := list $.Values.server (get $.Values $engine) (omit $pool "price" "engine") | compact }}
{{- $before := deepCopy $server }}
{{- $server = mergeOverwrite $server (deepCopy $layer) }}
{{- range list "args" "env" "tolerations" }}
{{- $joined := concat (get $before . | default list) (get $layer . | default list) }}
{{- if $joined }}{{ $_ := set $server . $joined }}{{ end }}
{{- end }}
{{- end }}
{{- if not (pick $server "model" "fromDeployment" "fromStatefulSet" "fromLeaderWorkerSet" "fromInferenceService" | values | compact) }}{{ $_ := set $server "model" $.Values.model }}{{ end }}
{{- $targets = append $targets (merge (dict "name" $name $engine $server) (pick $pool "price")) }}
{{- end }}
{{- $targets = concat $targets .Values.targets }}
{{- if not $targets }}
{{- fail "set pools to the GPU pools to compare; the chart's examples/ folder has values files to start from" }}
{{- end }}
{{- $spec := omit (deepCopy .Values) "model" "server" "vllm" "sglang" "pools" "run" "schedule" "podMonitor" "global" }}
{{- $_ := set $spec "targets" $targets }}
{{- if not (hasKey $spec "objectives") }}
{{- $objectives := list (dict "metric" "ttft" "percentile" 95 "max" "500ms") (dict "metric" "tpot" "percentile" 95 "max" "50ms") }}
{{- if has (($spec.workload | default dict).api | default "") (list "Embeddings" "Rerank") }}
{{- $objectives = list (dict "metric" "e2e" "percentile" 95 "max" "500ms") }}
{{- end }}
{{- $_ := set $spec "objectives" $objectives }}
{{- end }}
{{- $load := $spec.load | default dict }}
{{- if not (or $load.stages $load.replay $load.search) }}{{ $_ := set $spec "load" (set $load "search" dict) }}{{ end }}
{{- if and ($spec.demand | default dict).rate (eq (($load.search | default dict).by | default "Rate") "Concurrency") }}
{{- fail "demand.rate needs load.search.by=Rate: a capacity found by concurrency cannot size a fleet for a rate" }}
{{- end }}
{{- include "compare.withNumbers" (dict "value" $spec "path" "spec" "fields" (.Files.Lines "number-fields.txt")) }}
{{- end }}

{{/* .value as JSON. `--set` passes 2.5 on as text, which becomes a number again where .path is one of .fields. */}}
{{- define "compare.withNumbers" -}}
{{- if and (kindIs "string" .value) (has .path .fields) }}
{{- float64 .value | toJson }}
{{- else if kindIs "map" .value }}
{{- $entries := list }}
{{- range $name, $part := .value }}
{{- $json := include "compare.withNumbers" (dict "value" $part "path" (print $.path "." $name) "fields" $.fields) }}
{{- $entries = append $entries (printf "%s:%s" (toJson $name) $json) }}
{{- end }}
{{- printf "{%s}" (join "," $entries) }}
{{- else if kindIs "slice" .value }}
{{- $items := list }}
{{- range .value }}
{{- $items = append $items (include "compare.withNumbers" (dict "value" . "path" $.path "fields" $.fields)) }}
{{- end }}
{{- printf "[%s]" (join "," $items) }}
{{- else }}
{{- toJson .value }}
{{- end }}
{{- end }}

{{/* What is measured cannot change, so it names the benchmark. Prices, demand and currency can, and are left out. */}}
{{- define "compare.name" -}}
{{- $measured := set (omit (include "compare.spec" . | fromJson) "currency") "demand" dict }}
{{- range $measured.targets }}{{ $_ := unset . "price" }}{{ end -}}
{{ .Release.Name }}-{{ print (toJson $measured) .Values.run | sha256sum | trunc 8 }}
{{- end }}

{{- define "compare.cron" -}}
{{ (.Values.schedule | default dict).cron | default "" }}
{{- end }}

{{- define "compare.release" -}}
latbench-release-{{ .Release.Name }}
{{- end }}
