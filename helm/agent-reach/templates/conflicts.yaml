{{- /* Values that are each valid but do not go together. The schema could say so, but not say what to do. */}}
{{- with .Values }}
{{- if not (or .valkey.enabled .externalStoreUrl .existingSecret) }}
{{- fail "with valkey.enabled=false, set externalStoreUrl or existingSecret: without a store that outlives the pod, a write can be sent twice" }}
{{- end }}
{{- if and .valkey.enabled .externalStoreUrl }}
{{- fail "externalStoreUrl takes the place of the bundled Valkey: set valkey.enabled=false" }}
{{- end }}
{{- if and .existingSecret (or .adminToken .hashKey .externalStoreUrl .valkey.password) }}
{{- fail "existingSecret takes the place of adminToken, hashKey, externalStoreUrl and valkey.password: put them in that Secret" }}
{{- end }}
{{- range list "agent-reach-policy" "agent-reach-injector" "agent-reach-check" "agent-reach-dashboard" }}
{{- if hasKey $.Values.policies . }}
{{- fail (printf "policies.%s: the chart uses that name; choose another, or set `policy` for the default policy" .) }}
{{- end }}
{{- end }}
{{- end }}
