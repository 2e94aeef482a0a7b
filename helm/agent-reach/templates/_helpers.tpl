{{/*
Names are fixed, not made from the release's: the label is cluster-wide, so a second release would inject every pod
again. With fixed names Helm refuses to install one.
*/}}

{{/* Takes the root context and a component's name. */}}
{{- define "reach.labels" -}}
{{- $ := index . 0 -}}
{{ include "reach.selector" (index . 1) }}
app.kubernetes.io/instance: {{ $.Release.Name | quote }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "reach.selector" -}}
app.kubernetes.io/name: agent-reach
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes the root context, a component's name and the object's. */}}
{{- define "reach.metadata" -}}
name: {{ index . 2 }}
namespace: {{ (index . 0).Release.Namespace | quote }}
labels: {{- include "reach.labels" . | nindent 2 }}
{{- end }}

{{- define "reach.image" -}}
{{- $image := .Values.image -}}
{{- required "set image.repository to where you pushed the image that the Containerfile builds" $image.repository -}}
{{- if $image.digest }}@{{ $image.digest }}{{ else }}:{{ $image.tag | default .Chart.AppVersion }}{{ end -}}
{{- end }}

{{- define "reach.namespaces" -}}
{{ .Values.namespaces | default (list .Release.Namespace) | toJson }}
{{- end }}

{{/* The text of every policy, by the name of its ConfigMap. */}}
{{- define "reach.policies" -}}
{{- $default := .Values.policy | default (.Files.Get "default-policy.yaml") -}}
{{ merge (dict "agent-reach-policy" $default) .Values.policies | toJson }}
{{- end }}

{{/* What the chart's own pods share. Takes the root context, the values that place the pod, and its uid. */}}
{{- define "reach.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ index . 2 }}
  runAsGroup: {{ index . 2 }}
  fsGroup: {{ index . 2 }}
  seccompProfile: {type: RuntimeDefault}
{{- with (index . 0).Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (index . 1) "priorityClassName" "nodeSelector" "tolerations" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "reach.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
