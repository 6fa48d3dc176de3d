{{- define "embank.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "embank.image" -}}
{{- /* Helm reads a file's numbers as floats, and would print 20270102 as 2.0270102e+07. */}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion }}
{{- .Values.image.repository }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) }}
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

{{- /* Takes the root and more labels. */}}
{{- define "embank.labelsWith" -}}
{{ merge (include "embank.labels" (first .) | fromYaml) (last .) | toYaml }}
{{- end }}

{{- /* Takes the root, a name, a namespace or "" for the whole cluster, and rules. */}}
{{- define "embank.grant" -}}
{{- $kind := .namespace | empty | ternary "ClusterRole" "Role" }}
{{- range $object := list $kind (print $kind "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ $.name }}
  {{- with $.namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "embank.labels" $.root | nindent 4 }}
{{- if eq $object $kind }}
rules: {{- $.rules | nindent 2 }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $.name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "embank.name" $.root }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end }}
