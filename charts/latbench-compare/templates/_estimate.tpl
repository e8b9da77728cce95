{{/* What `latbench validate` estimates for a search. The constants are generated, and a test compares the two. */}}
{{- define "compare.estimate" -}}
{{- $spec := include "compare.spec" . | fromJson }}
{{- $constants := .Files.Get "estimate.json" | fromJson }}
{{- if not (hasKey $spec.load "search") -}}
For the GPU time and cost of these stages: helm get manifest {{ .Release.Name }} -n {{ .Release.Namespace }} | latbench validate -
{{ else }}
{{- $search := $spec.load.search }}
{{- $budget := $spec.budget | default dict }}
{{- $limit := include "compare.seconds" ($search.timeLimit | default $constants.timeLimit) | float64 }}
{{- $isModelled := empty (include "compare.notModelled" (dict "spec" $spec "constants" $constants)) }}
{{- $ratio := divf $constants.tolerance ($search.tolerance | default $constants.tolerance) }}
{{- $usual := ternary $constants.modelledSearchSeconds $constants.measuredSearchSeconds $isModelled }}
{{- $load := minf $limit (mulf $usual (maxf (mulf $ratio $ratio) $constants.minSearchShare)) }}
{{- $hours := 0.0 }}{{ $maxHours := 0.0 }}{{ $cost := 0.0 }}{{ $maxCost := 0.0 }}
{{- $copies := list }}{{ $charged := list }}
{{- range $spec.targets }}
{{- $server := .vllm | default .sglang | default dict }}
{{- $price := .price | default dict }}
{{- $isCharged := or $price.perRequest $price.perMillionInputTokens $price.perMillionOutputTokens }}
{{- $gpus := 0 }}{{ $maxStartup := 0.0 }}
{{- if $server }}
{{- $gpus = mul ($server.gpus | default 1) ($server.replicas | default 1) }}
{{- $maxStartup = mulf 2 (include "compare.seconds" ($server.startupTimeout | default $constants.startupTimeout)) }}
{{- if not (or $server.model $server.gpus) }}{{ $copies = append $copies .name }}{{ end }}
{{- else if or (hasKey $price "perGpuHour") (and $budget.gpuHours (not $isCharged)) }}
{{- $gpus = 1 }}
{{- end }}
{{- $gpus = $price.gpus | default $gpus }}
{{- if $isCharged }}{{ $charged = append $charged .name }}{{ end }}
{{- $expected := divf (mulf $gpus (addf (minf $constants.startupSeconds $maxStartup) $load)) 3600 }}
{{- $most := divf (mulf $gpus (addf $maxStartup $limit)) 3600 }}
{{- $hours = addf $hours $expected }}
{{- $maxHours = addf $maxHours $most }}
{{- $cost = addf $cost (mulf $expected ($price.perGpuHour | default 0)) }}
{{- $maxCost = addf $maxCost (mulf $most ($price.perGpuHour | default 0)) }}
{{- end }}
{{- include "compare.estimateLine" (dict "title" "GPU hours" "expected" $hours "most" $maxHours "budget" $budget.gpuHours) }}
{{- include "compare.estimateLine" (dict "title" "Cost of the GPUs" "expected" $cost "most" $maxCost "budget" $budget.cost "unit" $spec.currency) }}
{{- with $copies -}}
This counts one GPU a replica for {{ join ", " . }}. A copy has as many as its original.
{{ end }}
{{- with $charged -}}
The prices of requests and tokens are not estimated: {{ join ", " . }}.
{{ end }}
{{- end }}
{{- end }}

{{- define "compare.estimateLine" -}}
{{- $unit := ternary "" (print " " .unit) (empty .unit) }}
{{- $budget := float64 (.budget | default 0) }}
{{- if .most -}}
{{ .title }}: about {{ printf "%.2f" .expected }}{{ $unit }}, and
{{- if and $budget (lt $budget .most) }} at most {{ printf "%.2f" $budget }}{{ $unit }}, which is the budget.
{{- if lt $budget .expected }} That is likely to stop the run early.{{ end }}
{{- else }} up to {{ printf "%.2f" .most }}{{ $unit }} at the time limits.
{{- end }}
{{ end }}
{{- end }}

{{/* Not empty if no model can guide the search. */}}
{{- define "compare.notModelled" -}}
{{- $constants := .constants }}
{{- $workload := .spec.workload | default dict }}
{{- if or (eq (.spec.load.search.by | default "Rate") "Concurrency") (eq (toString $workload.stream) "false") }}x{{ end }}
{{- if has ($workload.api | default "") (list "Embeddings" "Rerank") }}x{{ end }}
{{- range concat (list .spec $workload) ($workload.mix | default list) }}
{{- if or .conversation .sessions .giveUp (hasKey . "images") }}x{{ end }}
{{- range .objectives }}
{{- if or (not (has .metric $constants.modelledMetrics)) (gt (float64 (.percentile | default 0)) $constants.maxPercentile) }}x{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "compare.seconds" -}}
{{ toDate "2006-01-02T15:04:05Z07:00" "1970-01-01T00:00:00Z" | dateModify . | unixEpoch }}
{{- end }}
