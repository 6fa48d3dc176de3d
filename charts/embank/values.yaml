# The one image that the operator and the tables' pods run. Changing it rolls every table.
image:
  repository: embank
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

crds:
  # Install and upgrade the CRDs with the chart. An uninstall leaves them, and so the tables, in place.
  install: true

# Run only this namespace's tables, with no cluster-wide permissions. By default, those of all.
watchNamespace: ""

networkPolicy:
  # NetworkPolicy peers that may connect to every table, such as Prometheus.
  from: []

# The first two need the Prometheus operator's CRDs. `labels` are what it, or Grafana's sidecar, selects by.
monitoring:
  # One for the operator, which also makes one for each table with that table's token and authority.
  podMonitor:
    enabled: false
    labels: {}
  alerts:
    enabled: false
    labels: {}
    # Where your team can read docs/runbooks.md. Each alert links to its section.
    runbookUrl: docs/runbooks.md
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# The rest is for the operator's pods only. A table's pods follow its spec.pod.

# One works at a time, and the others stand by.
replicas: 1
logLevel: info
imagePullSecrets: []
resources:
  requests:
    cpu: 20m
    memory: 100Mi
  limits:
    memory: 512Mi
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
