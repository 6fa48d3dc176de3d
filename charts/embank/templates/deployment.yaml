apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "embank.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "embank.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two operators must not overlap.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "embank.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "embank.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "embank.name" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: {{ include "embank.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
          command: [/usr/local/bin/embank-operator, run]
          args:
            - {{ print "--image=" (include "embank.image" .) | quote }}
            - {{ print "--image-pull-policy=" .Values.image.pullPolicy | quote }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
