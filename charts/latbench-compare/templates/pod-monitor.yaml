{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  selector:
    matchLabels: {latbench.dev/component: server}
  podMetricsEndpoints:
    - {port: http, interval: {{ .Values.podMonitor.interval | quote }}}
{{- end }}
