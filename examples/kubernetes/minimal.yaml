# One shard on CPU, with a 1Gi cache and a 10Gi volume.
apiVersion: embank.dev/v1alpha1
kind: EmbeddingTable
metadata:
  name: minimal
spec:
  dimension: 64
