{{- /* One policy for each kind of pod, with the connections that it needs. docs/reference/security.md has them as a table. */}}
{{- $values := .Values.networkPolicy }}
{{- if and $values.defaultDenyNamespaces (not $values.apiServerCidrs) }}
{{- fail "networkPolicy.defaultDenyNamespaces needs networkPolicy.apiServerCidrs: see `kubectl get endpointslice kubernetes`" }}
{{- end }}
{{- define "latbench.hops" }}
{{- $values := .Values.networkPolicy }}
{{- $coordinators := `{matchLabels: {latbench.dev/component: coordinator}}` }}
{{- $workers := `{matchLabels: {latbench.dev/component: worker}}` }}
{{- $servers := `{matchLabels: {latbench.dev/component: server}}` }}
{{- $senders := printf `{from: [{podSelector: %s}, {podSelector: %s}]}` $coordinators $workers }}
{{- $dns := `{to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}, podSelector: {matchLabels: {k8s-app: kube-dns}}}], ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]}` }}
{{- $outside := list $dns }}
{{- range $values.extraEgress }}{{ $outside = append $outside (toJson .) }}{{ end }}
{{- $toTargets := append $outside (printf `{to: [{podSelector: %s}]}` $servers) }}
{{- with $values.targetSelector }}{{ $toTargets = append $toTargets (printf `{to: [{podSelector: %s}]}` (toJson .)) }}{{ end }}
{{- $apiServers := list }}
{{- range $values.apiServerCidrs }}{{ $apiServers = append $apiServers (dict "ipBlock" (dict "cidr" .)) }}{{ end }}
{{- $api := printf `{to: %s, ports: [{port: 443}, {port: 6443}]}` (toJson $apiServers) }}
coordinator:
  podSelector: {{ $coordinators }}
  egress: [{{ join ", " $toTargets }}, {{ $api }}]
  {{- /* Policies add up, so this would undo the one that admits only a run's own workers. */}}
  {{- if not $values.fence }}
  ingress: [{from: [{podSelector: {{ $workers }}}], ports: [{port: 5557}]}]
  {{- end }}
worker:
  podSelector: {{ $workers }}
  egress: [{{ join ", " $toTargets }}, {to: [{podSelector: {{ $coordinators }}}], ports: [{port: 5557}]}]
archiver:
  podSelector: {matchLabels: {latbench.dev/component: archiver}}
  egress: [{{ join ", " $outside }}]
server:
  podSelector: {{ $servers }}
  egress: [{{ join ", " $outside }}]
  ingress: [{{ $senders }}{{ with $values.prometheus }}, {from: [{{ toJson . }}]}{{ end }}]
{{- with $values.targetSelector }}
target:
  podSelector: {{ toJson . }}
  ingress: [{{ $senders }}]
{{- end }}
operator:
  podSelector:
    matchLabels: {{- include "latbench.selector" . | nindent 6 }}
  egress: [{{ join ", " $outside }}, {{ $api }}{{ range (include "latbench.notices" . | fromYaml).egress }}, {{ toJson . }}{{ end }}{{ with $values.prometheus }}, {to: [{{ toJson . }}]}{{ end }}]
  {{- with $values.prometheus }}
  ingress: [{from: [{{ toJson . }}], ports: [{port: metrics}]}]
  {{- end }}
{{- end }}
{{- range $namespace := $values.defaultDenyNamespaces }}
{{- range $kind, $spec := include "latbench.hops" $ | fromYaml }}
{{- if or (ne $kind "operator") (eq $namespace $.Release.Namespace) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "latbench.globalName" $ }}-{{ $kind }}
  namespace: {{ quote $namespace }}
  labels: {{- include "latbench.labels" $ | nindent 4 }}
spec: {{- toYaml $spec | nindent 2 }}
  policyTypes: {{ list (and $spec.ingress "Ingress") (and $spec.egress "Egress") | compact | toJson }}
{{- end }}
{{- end }}
{{- end }}
