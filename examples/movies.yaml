apiVersion: embank.dev/v1alpha1
kind: EmbeddingTable
metadata:
  name: movies
spec:
  dimension: 16
  optimizer: {type: adagrad, learningRate: 0.05}
  caches:
    memory: {size: 256Mi}
