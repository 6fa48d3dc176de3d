{{- define "embank.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "embank.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion | toString }}
{{- end }}

{{- define "embank.selector" -}}
app.kubernetes.io/name: embank-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "embank.labels" -}}
{{ include "embank.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
