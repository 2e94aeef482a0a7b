{{- if .Values.checkPolicies }}
{{- $policies := include "reach.policies" . | fromJson }}
{{- $files := deepCopy .Values.policyFiles }}
{{- range $name, $text := $policies }}
{{- $_ := set $files (printf "%s.yaml" $name) $text }}
{{- end }}
# A copy, so that the check is over before any sidecar can see the new policies.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "reach.metadata" (list . "check" "agent-reach-check") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data: {{- toYaml $files | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "reach.metadata" (list . "check" "agent-reach-check") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    # A failed Job stays, for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        {{- include "reach.labels" (list . "check") | nindent 8 }}
        # A mesh's proxy that never exits would keep the Job from finishing.
        sidecar.istio.io/inject: "false"
    spec:
      restartPolicy: Never
      {{- include "reach.pod" (list . .Values.injector 17400) | nindent 6 }}
      containers:
        - name: check
          image: {{ include "reach.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - check
            {{- range $name, $_ := $policies }}
            - /policies/{{ $name }}.yaml
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.injector.resources }}
          {{- include "reach.confined" . | nindent 10 }}
          volumeMounts:
            - {name: policies, mountPath: /policies, readOnly: true}
      volumes:
        - name: policies
          configMap: {name: agent-reach-check}
{{- end }}
