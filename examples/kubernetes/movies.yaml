# Two GPU shards that upload a checkpoint every half hour. First make the Secret:
#   kubectl create secret generic s3-keys \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: embank.dev/v1alpha1
kind: EmbeddingTable
metadata:
  name: movies
spec:
  dimension: 64
  shards: 2
  optimizer: {type: adagrad, learningRate: 0.05}
  caches:
    gpu: {size: 8Gi}
    memory: {size: 16Gi}
  storage: {size: 500Gi}
  checkpoints:
    schedule: "*/30 * * * *"
    objectStore:
      url: s3://models/embank
      region: us-east-1
      credentialsSecret: s3-keys
  pod:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
