{{- $spec := include "compare.spec" . | fromJson | toPrettyJson -}}
apiVersion: latbench.dev/v1alpha1
{{- if include "compare.cron" . }}
kind: LatencyBenchmarkSchedule
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    latbench.dev/release: {{ include "compare.release" . }}
spec:
  schedule: {{ .Values.schedule.cron | quote }}
  timeZone: {{ .Values.schedule.timeZone | default "UTC" | quote }}
  template: {{ $spec | nindent 4 }}
{{- else }}
kind: LatencyBenchmark
metadata:
  name: {{ include "compare.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    # The operator cancels an unfinished benchmark when a later one of its series appears.
    latbench.dev/series: {{ .Release.Name | quote }}
  annotations:
    latbench.dev/release: {{ include "compare.release" . }}
    # Results outlive upgrades, uninstalls and GitOps pruning.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    argocd.argoproj.io/compare-options: IgnoreExtraneous
    kustomize.toolkit.fluxcd.io/prune: disabled
spec: {{ $spec | nindent 2 }}
{{- end }}
