# One image serves the operator and the load pods. Build it from the Dockerfile and push it to your registry.
image:
  repository: latbench
  tag: "" # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names. They must also exist in each namespace that holds benchmarks.

# The one namespace to serve, with a Role in place of a ClusterRole. Empty: all namespaces.
watchNamespace: ""

rbac:
  # Reading nodes gives results their GPU product and driver. It needs a ClusterRole.
  readNodes: true
  # Reading logs gives the cause when a managed server does not start. The operator reads no other pod's.
  readServerLogs: true
  # Lets the built-in admin and edit roles create benchmarks, and the view role read them. It needs ClusterRoles.
  aggregate: true

# The most that a benchmark may ask of one target, such as {rate: 200, concurrency: 512, workers: 8}.
limits: {}

loadPods:
  # Merged into every coordinator, worker and archiver pod. A benchmark's own podTemplate overrides it.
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
  # The longest wait for a sample that has been scraped but does not show yet, as behind remote write.
  ingestDelaySeconds: 30

# Monitoring of schedules. serviceMonitor and prometheusRule need the Prometheus Operator's CRDs.
monitoring:
  serviceMonitor: false
  prometheusRule: false
  # A ConfigMap labelled grafana_dashboard, for Grafana's sidecar.
  dashboard: false
  # Added to those three, such as the label that your Prometheus selects them by.
  labels: {}
  # The alert LatbenchRunOverdue fires this long after a scheduled time, if no valid run has finished since.
  overdueHours: 6

# Posts regressions, recoveries, failures, errors and finished comparisons to webhooks, in Slack's format.
notices:
  # Each is like {name: team, secret: {name: slack, key: url}, namespaces: [llm], events: [Regression, Recovery]}.
  # The Secret is in the operator's namespace, and holds the webhook's URL. Default: all namespaces and all events.
  channels: []
  # The web sites that serve archives, such as {"s3://benchmarks/latbench": "https://reports.example.com"}.
  reportUrls: {}
  # An HTTP proxy for the webhooks, such as http://proxy.example.com:3128.
  proxy: ""
  # {name, key} of a ConfigMap in the operator's namespace, with a private CA of the webhooks.
  caConfigMap: {}
  # Where the operator's namespace is in networkPolicy.defaultDenyNamespaces: its egress rules for the webhooks.
  # A policy cannot name a host, so the default is port 443 of any address.
  egress: [{ports: [{port: 443}]}]

networkPolicy:
  # Gives each coordinator a NetworkPolicy that lets only its own workers reach its port.
  fence: true
  # Namespaces that deny traffic by default. Each gets policies that allow what a run needs.
  defaultDenyNamespaces: []
  # In those namespaces: the labels of your servers' pods, and more egress rules, as for a hosted API.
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
