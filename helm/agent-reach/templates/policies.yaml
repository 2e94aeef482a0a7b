{{- range $namespace := include "reach.namespaces" . | fromJsonArray }}
{{- range $name, $text := include "reach.policies" $ | fromJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name | quote }}
  namespace: {{ $namespace | quote }}
  labels: {{- include "reach.labels" (list $ "policy") | nindent 4 }}
data: {{- merge (dict "policy.yaml" $text) $.Values.policyFiles | toYaml | nindent 2 }}
{{- end }}
{{- end }}
