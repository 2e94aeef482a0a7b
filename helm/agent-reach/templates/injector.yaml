{{- $metadata := include "reach.metadata" (list . "injector" "agent-reach-injector") }}
{{- $selector := include "reach.selector" "injector" }}
{{- $config := dict "image" (include "reach.image" .) "imagePullPolicy" .Values.image.pullPolicy "mode" .Values.sidecar.mode }}
{{- $_ := set $config "policy" "agent-reach-policy" }}
{{- $_ := set $config "secret" (.Values.existingSecret | default "agent-reach") }}
{{- with .Values.imagePullSecrets }}{{ $_ := set $config "imagePullSecrets" . }}{{ end }}
{{- with deepCopy .Values.sidecar.resources }}
{{- /* Kubernetes takes `cpu: 1`, and the injector only text. */}}
{{- range $amounts := . }}
{{- range $name, $amount := $amounts }}{{ $_ := set $amounts $name (toString $amount) }}{{ end }}
{{- end }}
{{- $_ := set $config "resources" . }}
{{- end }}
# The injector never calls the API, so this account is bound to no role and its token is not mounted.
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata: {{- $metadata | nindent 2 }}
data:
  config.yaml: | {{- toYaml $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata | nindent 2 }}
spec:
  replicas: {{ .Values.injector.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "reach.labels" (list . "injector") | nindent 8 }}
        # The API server is outside any mesh, and must reach this pod directly.
        sidecar.istio.io/inject: "false"
      annotations:
        checksum/config: {{ toYaml $config | sha256sum | quote }}
    spec:
      serviceAccountName: agent-reach-injector
      {{- include "reach.pod" (list . .Values.injector 17400) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      containers:
        - name: injector
          image: {{ $config.image | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - injector
            - --config=/etc/reach/config/config.yaml
            - --listen=0.0.0.0:17443
            - --tls-cert=/etc/reach/tls/tls.crt
            - --tls-key=/etc/reach/tls/tls.key
          ports:
            - {name: https, containerPort: 17443}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.injector.resources }}
          {{- include "reach.confined" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/reach/config, readOnly: true}
            - {name: tls, mountPath: /etc/reach/tls, readOnly: true}
      volumes:
        - name: config
          configMap: {name: agent-reach-injector}
        - name: tls
          secret:
            secretName: agent-reach-injector-{{ ternary "issued" "tls" .Values.certManager.enabled }}
---
apiVersion: v1
kind: Service
metadata: {{- $metadata | nindent 2 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ipFamilies: [IPv4]
  ports:
    - {name: https, port: 17443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- $metadata | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
