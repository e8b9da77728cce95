prometheus:
  url: http://prometheus.latbench.svc:9090
  gpuPeriodSeconds: 1
limits: {rate: 500}
loadPods:
  schedulingTimeout: 20s
  # Each node of the test cluster has only the host's few cores.
  podTemplate:
    spec:
      containers:
        - {name: latbench, resources: {requests: {cpu: 50m}}}
        - {name: worker, resources: {requests: {cpu: 250m}}}
