{{- if .Values.certManager.enabled }}
{{- if not .Values.certManager.issuerRef }}
# A CA of its own, so that the webhook's bundle stays good while a renewed certificate is on its way to the pods.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "reach.metadata" (list . "injector" "agent-reach-self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "reach.metadata" (list . "injector" "agent-reach-ca") | nindent 2 }}
spec:
  isCA: true
  commonName: agent-reach-injector-ca
  duration: 87600h
  secretName: agent-reach-ca
  issuerRef: {name: agent-reach-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {{- include "reach.metadata" (list . "injector" "agent-reach-ca") | nindent 2 }}
spec:
  ca: {secretName: agent-reach-ca}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "reach.metadata" (list . "injector" "agent-reach-injector") | nindent 2 }}
spec:
  dnsNames: [agent-reach-injector.{{ .Release.Namespace }}.svc]
  secretName: agent-reach-injector-issued
  issuerRef: {{ .Values.certManager.issuerRef | default (dict "name" "agent-reach-ca") | toJson }}
{{- end }}
