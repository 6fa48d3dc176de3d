# The table that examples/recommender.py trains. It has a bucket, so ratings-serving.yaml can follow it and
#   kubectl scale etable/ratings --replicas=3
# can move it to three shards. movies.yaml says how to make the Secret.
apiVersion: embank.dev/v1alpha1
kind: EmbeddingTable
metadata:
  name: ratings
spec:
  dimension: 16
  shards: 2
  optimizer: {type: adagrad, learningRate: 0.05}
  caches:
    memory: {size: 64Mi}
  checkpoints:
    objectStore:
      url: s3://models/embank
      region: us-east-1
      credentialsSecret: s3-keys
