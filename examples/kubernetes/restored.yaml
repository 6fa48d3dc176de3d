# A copy of movies on four CPU shards, from its newest checkpoint in the bucket.
apiVersion: embank.dev/v1alpha1
kind: EmbeddingTable
metadata:
  name: movies-copy
spec:
  # The dimension, initializer and optimizer.type must be those of the source.
  dimension: 64
  optimizer: {type: adagrad, learningRate: 0.05}
  shards: 4
  caches:
    memory: {size: 8Gi}
  storage: {size: 250Gi}
  restoreFrom:
    table: movies
    checkpoint: latest
    objectStore:
      url: s3://models/embank
      region: us-east-1
      credentialsSecret: s3-keys
