{{- $name := include "latbench.name" . }}
{{- $labels := merge (include "latbench.labels" . | fromYaml) .Values.monitoring.labels -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "latbench.labels" . | nindent 4 }}
spec:
  selector: {{- include "latbench.selector" . | nindent 4 }}
  ports: [{name: metrics, port: 9090, targetPort: metrics}]
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {name: {{ $name }}, namespace: {{ quote .Release.Namespace }}, labels: {{ toJson $labels }}}
spec:
  selector:
    matchLabels: {{- include "latbench.selector" . | nindent 6 }}
  # The namespace label stays the schedule's, so that alerts go to the team that owns it.
  endpoints: [{port: metrics, honorLabels: true}]
{{- end }}
{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: {{ $name }}, namespace: {{ quote .Release.Namespace }}, labels: {{ toJson $labels }}}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "OVERDUE_HOURS" (toString .Values.monitoring.overdueHours) | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  latbench.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
