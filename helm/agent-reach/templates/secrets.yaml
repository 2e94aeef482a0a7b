{{- if not .Values.existingSecret }}
{{- /* All in one file, since a random value differs each time that it is rendered. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace "agent-reach-keys").data | default dict }}
{{- $keys := dict }}
{{- range $key, $given := dict "admin-token" .Values.adminToken "hash-key" .Values.hashKey "valkey-password" .Values.valkey.password }}
{{- $_ := set $keys $key ($given | default (get $kept $key | b64dec) | default (randAlphaNum 43)) }}
{{- end }}
{{- $host := printf "agent-reach-valkey.%s.svc.%s" .Release.Namespace .Values.clusterDomain }}
{{- $bundled := printf "redis://:%s@%s:6379/0" (get $keys "valkey-password" | urlquery) $host }}
# The source of the copies below, so that the keys stay the same when `namespaces` changes.
apiVersion: v1
kind: Secret
metadata:
  {{- include "reach.metadata" (list . "keys" "agent-reach-keys") | nindent 2 }}
  annotations:
    # Running sidecars and the store's volume outlive an uninstall, so the keys that go with them do too.
    helm.sh/resource-policy: keep
data:
  {{- range $key, $value := $keys }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- range include "reach.namespaces" . | fromJsonArray }}
---
apiVersion: v1
kind: Secret
metadata:
  name: agent-reach
  namespace: {{ . | quote }}
  labels: {{- include "reach.labels" (list $ "sidecar") | nindent 4 }}
data:
  admin-token: {{ get $keys "admin-token" | b64enc | quote }}
  hash-key: {{ get $keys "hash-key" | b64enc | quote }}
  store-url: {{ $.Values.externalStoreUrl | default $bundled | b64enc | quote }}
{{- end }}
{{- end }}
