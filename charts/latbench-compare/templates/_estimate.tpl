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
{{- $screeningRatio := minf $ratio (divf $constants.tolerance $constants.screeningTolerance) }}
{{- $screening := minf $limit (mulf $usual (maxf (mulf $screeningRatio $screeningRatio) $constants.minSearchShare)) }}
{{- $hasHistory := or (include "compare.cron" .) $spec.baseline }}
{{- $mayConfirmRegression := and $hasHistory (dig "confirm" true ($spec.gate | default dict)) }}
{{- $hours := 0.0 }}{{ $maxHours := 0.0 }}{{ $cost := 0.0 }}{{ $maxCost := 0.0 }}
{{- $copies := list }}{{ $charged := list }}{{ $tuned := list }}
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
{{- $seconds := addf (minf $constants.startupSeconds $maxStartup) $load }}
{{- $maxMeasurements := 1 }}
{{- if hasKey $server "tune" }}
{{- $flags := get $constants.flags (ternary "vllm" "sglang" (hasKey . "vllm")) }}
{{- $screenings := include "compare.screenings" (dict "server" $server "flags" $flags "constants" $constants) | int }}
{{- $confirmations := mulf (sub $constants.usualConfirmations 1) (addf $constants.restartSeconds $load) }}
{{- $seconds = addf $seconds $confirmations (mulf $screenings (addf $constants.restartSeconds $screening)) }}
{{- $maxMeasurements = $constants.maxTrials }}
{{- $minutes := divf $seconds 60 | ceil | int }}
{{- $tuned = append $tuned (printf "Tuning %s: about %d trials in %d minutes." .name (add $screenings $constants.usualConfirmations) $minutes) }}
{{- end }}
{{- if $mayConfirmRegression }}{{ $maxMeasurements = add1 $maxMeasurements }}{{ end }}
{{- $maxSeconds := mulf $maxMeasurements (addf $maxStartup $limit) }}
{{- $expected := divf (mulf $gpus $seconds) 3600 }}
{{- $most := divf (mulf $gpus $maxSeconds) 3600 }}
{{- $hours = addf $hours $expected }}
{{- $maxHours = addf $maxHours $most }}
{{- $cost = addf $cost (mulf $expected ($price.perGpuHour | default 0)) }}
{{- $maxCost = addf $maxCost (mulf $most ($price.perGpuHour | default 0)) }}
{{- end }}
{{- include "compare.estimateLine" (dict "title" "GPU hours" "expected" $hours "most" $maxHours "budget" $budget.gpuHours) }}
{{- include "compare.estimateLine" (dict "title" "Cost of the GPUs" "expected" $cost "most" $maxCost "budget" $budget.cost "unit" $spec.currency) }}
{{- range $tuned -}}
{{ . }}
{{ end }}
{{- with $copies -}}
This counts one GPU a replica for {{ join ", " . }}. A copy has as many as its original.
{{ end }}
{{- with $charged -}}
The prices of requests and tokens are not estimated: {{ join ", " . }}.
{{ end }}
{{- end }}
{{- end }}

{{/* One for each other combination of a tuned server's settings, but for the batch limits. */}}
{{- define "compare.screenings" -}}
{{- $server := .server }}{{ $tune := $server.tune | default dict }}
{{- $combinations := 1 }}
{{- with $tune.models }}{{ $combinations = append . $server.model | uniq | len }}{{ end }}
{{- range $tune.env }}{{ $combinations = mul $combinations (uniq . | len) }}{{ end }}
{{- range $flag, $values := $tune.args }}
{{- if not (has (replace "_" "-" $flag) $.flags.batch) }}{{ $combinations = mul $combinations (uniq $values | len) }}{{ end }}
{{- end }}
{{- $gpus := int $server.gpus }}
{{- range concat ($server.args | default list) ($tune.args | default dict | keys) }}
{{- if has (regexFind "[^= ]+" . | replace "_" "-") $.flags.parallel }}{{ $gpus = 0 }}{{ end }}
{{- end }}
{{- $splits := 1 }}
{{- range list 1 2 4 8 16 32 }}
{{- $replicas := div (mul $gpus ($server.replicas | default 1)) . }}
{{- if and (lt . $gpus) (not (mod $gpus .)) (le $replicas (int $.constants.maxReplicas)) }}{{ $splits = add1 $splits }}{{ end }}
{{- end }}
{{- min (sub (mul $combinations $splits) 1) .constants.maxScreenings }}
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
