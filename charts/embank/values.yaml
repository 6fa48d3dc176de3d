# The one image that the operator and the tables' pods run. Changing it rolls every table.
image:
  repository: embank
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

crds:
  # Install and upgrade the CRD with the chart. An uninstall leaves it, and so the tables, in place.
  install: true

# The rest is for the operator's pod only. A table's pods follow its spec.pod.
imagePullSecrets: []
resources:
  requests:
    cpu: 20m
    memory: 64Mi
  limits:
    memory: 512Mi
nodeSelector: {}
tolerations: []
affinity: {}
