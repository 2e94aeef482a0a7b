{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: agent-reach-dashboard
  namespace: {{ .Release.Namespace | quote }}
  {{- $labels := include "reach.labels" (list . "dashboard") | fromYaml }}
  labels: {{- merge $labels .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  agent-reach.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
