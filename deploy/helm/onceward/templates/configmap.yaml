{{- range $table := list "merchant" "store" "upstream" }}
{{- if not (get $.Values.config $table) }}
{{- fail (printf "config.%s is required; deploy/helm/example-values.yaml shows one" $table) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "onceward.name" . }}
  {{- include "onceward.metadata" . | nindent 2 }}
data:
  onceward.toml: |
    {{- toToml .Values.config | nindent 4 }}
