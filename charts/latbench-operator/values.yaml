# One image serves the operator and the load pods. Build it from the Dockerfile and push it to your registry.
image:
  repository: latbench
  tag: "" # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names. They must also exist in each namespace that holds benchmarks.

# The one namespace to serve, with a Role in place of a ClusterRole. Empty: all namespaces.
watchNamespace: ""

rbac:
  # Reading nodes gives results their GPU product and driver. It takes a ClusterRole.
  readNodes: true
  # Lets holders of the built-in admin and edit roles create benchmarks, and of view read them. It takes ClusterRoles.
  aggregate: true

# The most that a benchmark may ask of one target, such as {rate: 200, concurrency: 512, workers: 8}.
limits: {}

loadPods:
  # Laid over every coordinator and worker, under each benchmark's own podTemplate.
  podTemplate: {}
  # How long a load pod may wait for a node.
  schedulingTimeout: 5m

prometheus:
  # Empty: server metrics come from the coordinator's own scrape, and there are no GPU figures.
  url: ""
  tenant: ""
  tenantHeader: X-Scope-OrgID
  # Each of these three is {name, key} of an object in the operator's namespace.
  bearerTokenSecret: {}
  passwordSecret: {}
  caConfigMap: {}
  username: ""
  timeoutSeconds: 10
  # How often the DCGM exporter reads the GPUs.
  gpuPeriodSeconds: 30

# For schedules. The first two need the Prometheus Operator's CRDs.
monitoring:
  serviceMonitor: false
  prometheusRule: false
  # A ConfigMap labelled grafana_dashboard, for Grafana's sidecar.
  dashboard: false
  # Added to those three, such as the label that your Prometheus selects them by.
  labels: {}
  # How long after a slot LatbenchRunOverdue fires, if there has been no valid run.
  overdueHours: 6

networkPolicy:
  # Gives each coordinator a policy that opens Locust's port to its own workers alone.
  fence: true
  # Namespaces that deny traffic by default. Each gets policies that allow what a run needs.
  defaultDenyNamespaces: []
  # For those: your own servers' pods, and more egress rules, as for a hosted API or a model download.
  targetSelector: {}
  extraEgress: []
  # The API server's addresses, from `kubectl get endpointslice kubernetes`, such as [10.0.0.1/32].
  apiServerCidrs: []
  # Prometheus as a policy's peer, such as {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}.
  prometheus: {}

# A reconcile that takes longer fails the liveness probe, which restarts the operator.
stalledAfter: 10m

resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
affinity: {}
podAnnotations: {}
priorityClassName: ""
