{{- $host := printf "agent-reach-injector.%s.svc" .Release.Namespace }}
{{- $tls := dict }}
{{- if not .Values.certManager.enabled }}
{{- $tls = (lookup "v1" "Secret" .Release.Namespace "agent-reach-injector-tls").data }}
{{- if not $tls }}
{{- /* The CA's key is thrown away, so it can vouch for nothing else. */}}
{{- $ca := genCA "agent-reach-injector-ca" 3650 }}
{{- $leaf := genSignedCert "agent-reach-injector" nil (list $host) 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata: {{- include "reach.metadata" (list . "injector" "agent-reach-injector-tls") | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $tls | nindent 2 }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: agent-reach
  labels: {{- include "reach.labels" (list . "injector") | nindent 4 }}
  {{- if .Values.certManager.enabled }}
  annotations:
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/agent-reach-injector
  {{- end }}
webhooks:
  - name: inject.agent-reach.io
    admissionReviewVersions: [v1]
    sideEffects: None
    # A pod that asks for the sidecar is never started without it, so no namespace is exempt and an error refuses the
    # pod. Other pods, the injector's own among them, never come here, so an outage cannot hold them up.
    failurePolicy: Fail
    objectSelector:
      # A slip such as "True" or "enabled" comes here too, to be refused.
      matchExpressions:
        - {key: agent-reach.io/inject, operator: Exists}
        - {key: agent-reach.io/inject, operator: NotIn, values: ["false"]}
    # A container that a later webhook adds must trust the sidecar's CA too.
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    clientConfig:
      service:
        name: agent-reach-injector
        namespace: {{ .Release.Namespace | quote }}
        port: 17443
        path: /mutate
      {{- with $tls }}
      caBundle: {{ get . "ca.crt" }}
      {{- end }}
