{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: agent-reach
  namespace: {{ .Release.Namespace | quote }}
  {{- $labels := include "reach.labels" (list . "sidecar") | fromYaml }}
  labels: {{- merge $labels .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  namespaceSelector:
    matchNames: {{ include "reach.namespaces" . }}
  selector:
    matchLabels: {agent-reach.io/inject: "true"}
  podMetricsEndpoints:
    - {port: reach-admin, path: /metrics, interval: {{ .Values.podMonitor.interval }}}
{{- end }}
