{{- $notices := include "latbench.notices" . | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "latbench.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "latbench.labels" . | nindent 4 }}
spec:
  # Runs go on without the operator, so one replica is enough.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "latbench.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "latbench.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ include "latbench.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ include "latbench.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, latbench_operator]
          env:
            - name: LATBENCH_SETTINGS
              value: {{ include "latbench.settings" . | fromYaml | toJson | replace "$" "$$" | quote }}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: LATBENCH_METRICS_ADDRESS
              value: ":9090"
          ports:
            - {name: metrics, containerPort: 9090}
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $notices }}
            - {name: notices, mountPath: /etc/notices, readOnly: true}
            {{- end }}
            {{- with .Values.prometheus }}
            {{- if or .bearerTokenSecret .passwordSecret .caConfigMap }}
            - {name: prometheus, mountPath: /etc/prometheus, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if or .bearerTokenSecret .passwordSecret .caConfigMap }}
        - name: prometheus
          projected:
            sources:
              {{- with .bearerTokenSecret }}
              - secret: {name: {{ quote .name }}, items: [{key: {{ quote .key }}, path: token}]}
              {{- end }}
              {{- with .passwordSecret }}
              - secret: {name: {{ quote .name }}, items: [{key: {{ quote .key }}, path: password}]}
              {{- end }}
              {{- with .caConfigMap }}
              - configMap: {name: {{ quote .name }}, items: [{key: {{ quote .key }}, path: ca.crt}]}
              {{- end }}
        {{- end }}
        {{- end }}
        {{- with $notices }}
        {{- /* Optional, so that a missing Secret fails its notices and does not keep the operator from starting. */}}
        - name: notices
          projected:
            sources:
              {{- range .channels }}
              - secret: {name: {{ quote .secret.name }}, optional: true, items: [{key: {{ quote .secret.key }}, path: channels/{{ .name }}}]}
              {{- end }}
              {{- with .caConfigMap }}
              - configMap: {name: {{ quote .name }}, optional: true, items: [{key: {{ quote .key }}, path: ca.crt}]}
              {{- end }}
        {{- end }}
