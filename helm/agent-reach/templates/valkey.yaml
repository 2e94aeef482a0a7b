{{- if .Values.valkey.enabled }}
{{- $valkey := .Values.valkey }}
{{- $metadata := include "reach.metadata" (list . "valkey" "agent-reach-valkey") }}
{{- $selector := include "reach.selector" "valkey" }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- $metadata | nindent 2 }}
spec:
  # One only: replication is asynchronous, so a failover could forget a write that was already sent.
  replicas: 1
  serviceName: agent-reach-valkey
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      # Without the chart's version, so that an upgrade does not restart the store for nothing.
      labels: {{- $selector | nindent 8 }}
      {{- with $valkey.password }}
      annotations:
        checksum/password: {{ sha256sum . | quote }}
      {{- end }}
    spec:
      {{- include "reach.pod" (list . $valkey 999) | nindent 6 }}
      containers:
        - name: valkey
          image: {{ $valkey.image | quote }}
          command: [valkey-server]
          # A record that is lost or evicted is a write that can be repeated.
          args: [
            --dir, /data,
            --appendonly, "yes",
            --appendfsync, always,
            --save, "",
            --maxmemory, {{ $valkey.maxmemory }},
            --maxmemory-policy, noeviction,
            --requirepass, $(REDISCLI_AUTH),
          ]
          env:
            # Under this name the probe's valkey-cli finds it too.
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.existingSecret | default "agent-reach-keys" | quote }}
                  key: valkey-password
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            # It listens while it is still loading its data, but then answers with an error.
            exec: {command: [valkey-cli, -e, dbsize]}
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            tcpSocket: {port: valkey}
            failureThreshold: 6
          resources: {{ toJson $valkey.resources }}
          {{- include "reach.confined" . | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $valkey.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ $valkey.storage }}}
---
apiVersion: v1
kind: Service
metadata: {{- $metadata | nindent 2 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: tcp-valkey, port: 6379, targetPort: valkey}
{{- if $valkey.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- $metadata | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ include "reach.namespaces" . }}}
          podSelector:
            matchLabels: {agent-reach.io/inject: "true"}
{{- end }}
{{- end }}
