# An account that can run `latbench trigger nightly`. Apply it in the schedule's namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: latbench-ci
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: latbench-ci
rules:
  # The request is an annotation. Whoever may patch a schedule can also change what it runs.
  - apiGroups: [latbench.dev]
    resources: [latencybenchmarkschedules]
    resourceNames: [nightly]
    verbs: [get, patch]
  - apiGroups: [latbench.dev]
    resources: [latencybenchmarks]
    verbs: [get]
  # A run's result is in ConfigMaps, whose names are not known beforehand.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: latbench-ci
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: latbench-ci}
subjects:
  - {kind: ServiceAccount, name: latbench-ci}
