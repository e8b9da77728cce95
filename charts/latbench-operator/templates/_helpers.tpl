{{- define "latbench.name" -}}
{{- ternary .Release.Name (printf "%s-operator" .Release.Name) (hasSuffix "operator" .Release.Name) -}}
{{- end }}

{{/* For objects outside the release's namespace, where releases of one name could clash. */}}
{{- define "latbench.globalName" -}}
{{ include "latbench.name" . }}-{{ .Release.Namespace }}
{{- end }}

{{- define "latbench.selector" -}}
app.kubernetes.io/name: latbench-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "latbench.labels" -}}
{{ include "latbench.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "latbench.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* The value `notices` if it has a channel. `helm upgrade --reuse-values` from an earlier chart leaves its defaults out. */}}
{{- define "latbench.notices" -}}
{{- with (.Values.notices).channels }}
{{- $names := list }}
{{- range . }}
{{- if has .name $names }}{{ fail (printf "notices.channels has two channels named %s: rename one" .name) }}{{ end }}
{{- $names = append $names .name }}
{{- end }}
{{- toYaml $.Values.notices }}
{{- end }}
{{- end }}

{{/* The operator's Settings model. */}}
{{- define "latbench.settings" -}}
image: {{ include "latbench.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
namespace: {{ .Values.watchNamespace | quote }}
{{- $limits := deepCopy (.Values.limits | default dict) }}
{{- with $limits.rate }}{{ $_ := set $limits "rate" (float64 .) }}{{ end }}
limits: {{ toJson $limits }}
podTemplate: {{ toJson .Values.loadPods.podTemplate }}
schedulingTimeout: {{ .Values.loadPods.schedulingTimeout }}
stalledAfter: {{ .Values.stalledAfter }}
networkPolicy: {{ .Values.networkPolicy.fence }}
{{- with include "latbench.notices" . | fromYaml }}
notices:
  channels: {{ toJson .channels }}
  reportUrls: {{ .reportUrls | default dict | toJson }}
  proxy: {{ .proxy | default "" | quote }}
  namespace: {{ quote $.Release.Namespace }}
  outbox: {{ include "latbench.name" $ | quote }}
{{- end }}
{{- with .Values.prometheus }}
{{- if .url }}
prometheus:
  url: {{ .url | quote }}
  tenantHeader: {{ .tenantHeader | quote }}
  timeoutS: {{ .timeoutSeconds }}
  gpuPeriodS: {{ float64 .gpuPeriodSeconds | toJson }}
  ingestDelayS: {{ .ingestDelaySeconds | default 30 }}
  tenant: {{ .tenant | default nil | toJson }}
  username: {{ .username | default nil | toJson }}
  bearerTokenFile: {{ if .bearerTokenSecret }}/etc/prometheus/token{{ end }}
  passwordFile: {{ if .passwordSecret }}/etc/prometheus/password{{ end }}
  caFile: {{ if .caConfigMap }}/etc/prometheus/ca.crt{{ end }}
{{- end }}
{{- end }}
{{- end }}
