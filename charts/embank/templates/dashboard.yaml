{{- if .Values.monitoring.dashboard.enabled }}
{{- $source := dict "type" "prometheus" "uid" "${source}" }}
{{- $panels := list }}
{{- range $index, $panel := .Files.Get "files/panels.yaml" | fromYamlArray }}
  {{- $targets := list }}
  {{- range $legend, $query := $panel.queries }}
    {{- $expr := replace "$shards" `job="embank",namespace="$namespace",embank_table="$table"` $query }}
    {{- $targets = append $targets (dict "refId" (print "Q" (len $targets)) "legendFormat" $legend "expr" $expr) }}
  {{- end }}
  {{- $panels = append $panels (dict
    "id" (add1 $index) "type" "timeseries" "title" $panel.title "description" ($panel.description | default "")
    "gridPos" (dict "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)) "w" 8 "h" 8)
    "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)
    "datasource" $source "targets" $targets) }}
{{- end }}
{{- $variables := list
  (dict "name" "source" "type" "datasource" "query" "prometheus")
  (dict "name" "namespace" "type" "query" "datasource" $source "refresh" 2
    "query" "label_values(embank_rows, namespace)")
  (dict "name" "table" "type" "query" "datasource" $source "refresh" 2
    "query" `label_values(embank_rows{namespace="$namespace"}, table)`) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "embank.labelsWith" (list . .Values.monitoring.dashboard.labels) | nindent 4 }}
data:
  embank.json: |
    {{- dict "uid" "embank" "title" "Embank" "schemaVersion" 39 "refresh" "30s" "time" (dict "from" "now-3h" "to" "now")
      "templating" (dict "list" $variables) "panels" $panels | toPrettyJson | nindent 4 }}
{{- end }}
