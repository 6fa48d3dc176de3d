{{- define "embank.tableRules" -}}
- apiGroups: [embank.dev]
  resources: [embeddingtables]
  verbs: [list, watch, patch]
- apiGroups: [embank.dev]
  resources: [embeddingcheckpoints]
  verbs: [list, watch]
- apiGroups: [embank.dev]
  resources: [embeddingtables/status, embeddingcheckpoints/status]
  verbs: [patch]
# Some clusters ask for this before an object may block its owner's deletion.
- apiGroups: [embank.dev]
  resources: [embeddingtables/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [configmaps, secrets, services]
  verbs: [get, list, watch, create, patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch, delete]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [list, watch, patch, delete]
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- if .Values.monitoring.podMonitor.enabled }}
- apiGroups: [monitoring.coreos.com]
  resources: [podmonitors]
  verbs: [get, list, watch, create, patch]
{{- end }}
{{- end }}

{{- define "embank.leaseRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "embank.name" . }}]
  verbs: [get, patch, update]
{{- end }}

{{- $name := include "embank.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "embank.labels" . | nindent 4 }}
{{ include "embank.grant" (dict "root" . "name" $name "namespace" .Values.watchNamespace "rules" (include "embank.tableRules" .)) }}
{{ include "embank.grant" (dict "root" . "name" (print $name "-lease") "namespace" .Release.Namespace "rules" (include "embank.leaseRules" .)) }}
