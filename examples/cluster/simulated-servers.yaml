# Two simulated vLLM servers of different speeds, on the two GPU pools of `make cluster`.
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: a100}
spec:
  selector: {matchLabels: {app: a100}}
  template:
    metadata: {labels: {app: a100}}
    spec:
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: vllm
          image: latbench:dev
          args: [simulate, --host=0.0.0.0, --slowdown=5]
          env: # These label its DCGM series.
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 1, timeoutSeconds: 10}
          resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: v1
kind: Service
metadata: {name: a100}
spec:
  selector: {app: a100}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: h100}
spec:
  selector: {matchLabels: {app: h100}}
  template:
    metadata: {labels: {app: h100}}
    spec:
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
      tolerations: [{key: nvidia.com/gpu, operator: Exists}]
      containers:
        - name: vllm
          image: latbench:dev
          args: [simulate, --host=0.0.0.0, --slowdown=3]
          env: # These label its DCGM series.
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 1, timeoutSeconds: 10}
          resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: v1
kind: Service
metadata: {name: h100}
spec:
  selector: {app: h100}
  ports: [{name: http, port: 8000}]
