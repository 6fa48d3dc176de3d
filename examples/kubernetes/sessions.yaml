# A table for ids that never stop coming. One gets a row in its second update, and loses it after a month
# without a write.
apiVersion: embank.dev/v1alpha1
kind: EmbeddingTable
metadata:
  name: sessions
spec:
  dimension: 256
  expireAfter: 30d
  admission: {minUpdates: 2}
  caches:
    memory: {size: 16Mi}
