{{- if .Values.alerts.enabled }}
{{- $text := .Files.Get "alerts.yaml" }}
{{- range $name, $value := omit .Values.alerts "enabled" "labels" "disabled" }}
{{- $text = replace (printf "<%s>" $name) (toString $value) $text }}
{{- end }}
{{- $rules := fromYaml $text }}
{{- range .Values.alerts.disabled }}
{{- if not (hasKey $rules .) }}
{{- fail (printf "alerts.disabled: there is no alert %s; there are %s" . (keys $rules | sortAlpha | join ", ")) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: agent-reach
  namespace: {{ .Release.Namespace | quote }}
  {{- $labels := include "reach.labels" (list . "alerts") | fromYaml }}
  labels: {{- merge $labels .Values.alerts.labels | toYaml | nindent 4 }}
spec:
  groups:
    - name: agent-reach
      rules:
        {{- range $name, $rule := $rules }}
        {{- if not (has $name $.Values.alerts.disabled) }}
        - {{- set $rule "alert" $name | toYaml | nindent 10 }}
        {{- end }}
        {{- end }}
{{- end }}
