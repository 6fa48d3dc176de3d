# Serves the newest complete checkpoint of ratings in half precision, from two replicas of two shards.
apiVersion: embank.dev/v1alpha1
kind: EmbeddingTable
metadata:
  name: ratings-serving
spec:
  dimension: 16
  dtype: float16
  shards: 2
  replicas: 2
  caches:
    memory: {size: 64Mi}
  follow:
    table: ratings
    # To roll back, put a checkpoint's id or name here, or a step such as step=1000.
    checkpoint: latest
    objectStore:
      url: s3://models/embank
      region: us-east-1
      credentialsSecret: s3-keys
