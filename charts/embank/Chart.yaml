apiVersion: v2
name: embank
description: The Embank operator, which runs EmbeddingTable resources
type: application
version: 0.1.0
appVersion: "0.1.0"
# Volume retention policies and the pod index label are stable from here on.
kubeVersion: ">=1.32.0-0"
