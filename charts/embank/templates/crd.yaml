{{- /* A template, since Helm never upgrades what is in a chart's crds/ folder. */}}
{{- if .Values.crds.install }}
{{ .Files.Get "files/crds.yaml" | required "files/crds.yaml is missing or empty" }}
{{- end }}
