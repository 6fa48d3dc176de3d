# A checkpoint of movies, now. It is named before-upgrade, and stays until it is deleted by that name.
apiVersion: embank.dev/v1alpha1
kind: EmbeddingCheckpoint
metadata:
  name: before-upgrade
spec:
  table: movies
