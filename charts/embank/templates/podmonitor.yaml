{{- if .Values.monitoring.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "embank.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "embank.labelsWith" (list . .Values.monitoring.podMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "embank.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      # A series names its table's namespace, not the operator's.
      honorLabels: true
{{- end }}
