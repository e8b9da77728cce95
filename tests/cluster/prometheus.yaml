# A Prometheus that scrapes vLLM and DCGM series from simulated servers each second.
apiVersion: v1
kind: Namespace
metadata:
  name: latbench
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: prometheus, namespace: latbench}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: latbench-test-prometheus}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
subjects: [{kind: ServiceAccount, name: prometheus, namespace: latbench}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: prometheus, namespace: latbench}
data:
  prometheus.yml: |
    global: {scrape_interval: 1s}
    scrape_configs:
      - job_name: vllm
        kubernetes_sd_configs: [{role: pod}]
        relabel_configs:
          - {source_labels: [__meta_kubernetes_pod_container_name], regex: vllm|sglang, action: keep}
          - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
          - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      # As with the GPU Operator, the exporter's own labels take the place of the workload's, which become exported_*.
      - job_name: dcgm
        metrics_path: /dcgm/metrics
        kubernetes_sd_configs: [{role: pod}]
        relabel_configs:
          - {source_labels: [__meta_kubernetes_pod_container_name], regex: vllm|sglang, action: keep}
          - {target_label: namespace, replacement: gpu-operator}
          - {target_label: pod, replacement: nvidia-dcgm-exporter}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: prometheus, namespace: latbench}
spec:
  selector: {matchLabels: {app: prometheus}}
  template:
    metadata: {labels: {app: prometheus}}
    spec:
      serviceAccountName: prometheus
      securityContext: {runAsNonRoot: true, runAsUser: 65534, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: prometheus
          image: prometheus:local
          args: [--config.file=/config/prometheus.yml, --storage.tsdb.path=/data]
          readinessProbe: {httpGet: {path: /-/ready, port: 9090}, periodSeconds: 1, timeoutSeconds: 10}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: config, mountPath: /config}, {name: data, mountPath: /data}]
      volumes: [{name: config, configMap: {name: prometheus}}, {name: data, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: prometheus, namespace: latbench}
spec:
  selector: {app: prometheus}
  ports: [{port: 9090}]
