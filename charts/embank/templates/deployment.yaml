apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "embank.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "embank.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "embank.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "embank.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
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
            - --listen=0.0.0.0:8080
            - --lease={{ include "embank.name" . }}
            {{- with .Values.watchNamespace }}
            - --namespace={{ . }}
            {{- end }}
            {{- $operator := dict
              "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace))
              "podSelector" (dict "matchLabels" (include "embank.selector" . | fromYaml)) }}
            {{- range prepend .Values.networkPolicy.from $operator }}
            - {{ print "--admit=" (toJson .) | quote }}
            {{- end }}
            {{- if .Values.monitoring.podMonitor.enabled }}
            - {{ print "--pod-monitor-labels=" (toJson .Values.monitoring.podMonitor.labels) | quote }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: EMBANK_LOG
              value: warn,embank={{ .Values.logLevel }}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
