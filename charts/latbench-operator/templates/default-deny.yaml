{{- $policy := .Values.networkPolicy }}
{{- $load := `{matchExpressions: [{key: latbench.dev/component, operator: In, values: [coordinator, worker, archiver]}]}` }}
{{- $servers := `{matchLabels: {latbench.dev/component: server}}` }}
{{- $coordinators := `{matchLabels: {latbench.dev/component: coordinator}}` }}
{{- $dns := `{ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]}` }}
{{- range $namespace := $policy.defaultDenyNamespaces }}
{{- if not $policy.apiServerCidrs }}
{{- fail "networkPolicy.defaultDenyNamespaces needs networkPolicy.apiServerCidrs: see `kubectl get endpointslice kubernetes`" }}
{{- end }}
{{- $targets := dict "servers" $servers }}
{{- with $policy.targetSelector }}{{ $_ := set $targets "targets" (toJson .) }}{{ end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ include "latbench.globalName" $ }}-load, namespace: {{ quote $namespace }}}
spec:
  podSelector: {{ $load }}
  policyTypes: [Egress]
  egress:
    - {{ $dns }}
    - {to: [{podSelector: {{ $coordinators }}}], ports: [{port: 5557}]}
    {{- range $targets }}
    - {to: [{podSelector: {{ . }}}]}
    {{- end }}
    {{- range $policy.extraEgress }}
    - {{ toJson . }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ include "latbench.globalName" $ }}-api, namespace: {{ quote $namespace }}}
spec:
  podSelector: {{ $coordinators }}
  policyTypes: [Egress]
  egress:
    {{- range $policy.apiServerCidrs }}
    - {to: [{ipBlock: {cidr: {{ quote . }}}}]}
    {{- end }}
{{- range $kind, $selector := $targets }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ include "latbench.globalName" $ }}-{{ $kind }}, namespace: {{ quote $namespace }}}
spec:
  podSelector: {{ $selector }}
  ingress: [{from: [{podSelector: {{ $load }}}]}]
  {{- if eq $kind "servers" }}
  egress:
    - {{ $dns }}
    {{- range $policy.extraEgress }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
