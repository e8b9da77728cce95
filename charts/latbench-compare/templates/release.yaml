# Uninstalling keeps the benchmarks and their results. The operator cancels an unfinished one when this is deleted.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "compare.release" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {latbench.dev/component: release}
{{- if not (include "compare.cron" .) }}
data:
  # For `latbench show RELEASE`. After a rollback, the release's benchmark is not its newest.
  benchmark: {{ include "compare.name" . | quote }}
{{- end }}
