apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "embank.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "embank.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "embank.name" . }}
  labels: {{- include "embank.labels" . | nindent 4 }}
rules:
  - apiGroups: [embank.dev]
    resources: [embeddingtables]
    verbs: [list, watch]
  - apiGroups: [embank.dev]
    resources: [embeddingtables/status]
    verbs: [patch]
  # Some clusters ask for this before an object may block its owner's deletion.
  - apiGroups: [embank.dev]
    resources: [embeddingtables/finalizers]
    verbs: [update]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [configmaps, secrets, services]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "embank.name" . }}
  labels: {{- include "embank.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "embank.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "embank.name" . }}
    namespace: {{ .Release.Namespace | quote }}
