{{- $name := include "latbench.globalName" . }}
{{- $role := ternary "ClusterRole" "Role" (empty .Values.watchNamespace) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "latbench.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "latbench.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}
metadata:
  name: {{ $name }}
  {{- with .Values.watchNamespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "latbench.labels" . | nindent 4 }}
rules:
  - {apiGroups: [latbench.dev], resources: [latencybenchmarks], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [latbench.dev], resources: [latencybenchmarkschedules], verbs: [get, list, watch]}
  - {apiGroups: [latbench.dev], resources: [latencybenchmarks/status, latencybenchmarkschedules/status], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # To check, before a server takes a GPU, that its run can go ahead.
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  {{- if .Values.rbac.readServerLogs }}
  # To find why a managed server did not start.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  {{- end }}
  # To find a target's pods, and to tell scaling in from the loss of one.
  - {apiGroups: [""], resources: [services], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [get]}
  # To copy a workload. These two kinds need not be installed.
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices], verbs: [get]}
  # To let a coordinator write its own two ConfigMaps, and nothing else.
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [create]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: [create]}
  {{- if .Values.networkPolicy.fence }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata:
  name: {{ $name }}
  {{- with .Values.watchNamespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "latbench.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "latbench.name" . }}, namespace: {{ quote .Release.Namespace }}}
{{- if and .Values.watchNamespace (include "latbench.notices" .) }}
---
# Notices wait in the operator's own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-notices
  namespace: {{ .Release.Namespace }}
  labels: {{- include "latbench.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [list, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-notices
  namespace: {{ .Release.Namespace }}
  labels: {{- include "latbench.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-notices}
subjects:
  - {kind: ServiceAccount, name: {{ include "latbench.name" . }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
{{- if .Values.rbac.readNodes }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-nodes
  labels: {{- include "latbench.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-nodes
  labels: {{- include "latbench.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-nodes}
subjects:
  - {kind: ServiceAccount, name: {{ include "latbench.name" . }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
{{- if .Values.rbac.aggregate }}
{{- range $to, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ $to }}
  labels: {{- include "latbench.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $to }}: "true"
rules:
  - {apiGroups: [latbench.dev], resources: [latencybenchmarks, latencybenchmarkschedules], verbs: [{{ $verbs }}]}
{{- end }}
{{- end }}
