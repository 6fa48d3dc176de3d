{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $rules := $.Files.Get "files/alerts.yaml" | fromYamlArray }}
{{- range $rule := $rules }}
  {{- $_ := set $rule.annotations "runbook_url" (print $.Values.monitoring.alerts.runbookUrl "#" (lower $rule.alert)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $.Release.Name }}-alerts
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "embank.labelsWith" (list $ .labels) | nindent 4 }}
spec:
  groups:
    - name: embank
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- end }}
