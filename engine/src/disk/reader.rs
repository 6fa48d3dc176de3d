//! Reads the rows of one shard of a checkpoint, and changes nothing.

use std::path::Path;

use embank_api::checkpoint::RowsQuery;
use embank_api::key::Key;
use embank_api::request::{Import, Missing};
use embank_api::spec::RowLayout;
use embank_api::{Result, ensure};

use super::Tick;
use super::snapshot::Summary;
use crate::config::Shape;
use crate::maths::Initial;
use crate::store::Store;

/// It holds its files open, and so outlasts their removal.
pub struct SnapshotReader {
    store: Store,
    shape: Shape,
    summary: Summary,
}

impl SnapshotReader {
    pub fn open(snapshot: &Path) -> Result<Self> {
        let summary = Summary::read(snapshot)?;
        let shape = Shape::of(&summary.layout);
        let store =
            Store::open_read_only(snapshot, shape).map_err(|error| error.within(snapshot.display()))?;
        Ok(Self { store, shape, summary })
    }

    /// The layout of the snapshot's rows, and its table's number of shards.
    pub fn describe(snapshot: &Path) -> Result<(RowLayout, u32)> {
        Summary::read(snapshot).map(|summary| (summary.layout, summary.shards))
    }

    pub(crate) fn summary(snapshot: &Path) -> Result<Summary> {
        Summary::read(snapshot)
    }

    /// Empty once this shard has no more.
    pub fn rows(&self, query: &RowsQuery) -> Result<Import<'static>> {
        let (dimension, limit) = (self.shape.dimension, query.most_rows(&self.summary.layout)?);
        let (mut ids, mut values, mut states) = (Vec::new(), Vec::new(), Vec::new());
        if let Some(first) = query.first_key() {
            self.store.scan(first, |key, row| {
                values.resize(values.len() + dimension, 0.0);
                let state = self.shape.unpack(row, &mut values[ids.len() * dimension..]);
                states.extend_from_slice(if query.state { state } else { &[] });
                ids.push(key.id());
                ids.len() < limit
            })?;
        }
        Ok(Import { ids: ids.into(), values: values.into(), state: states.into() })
    }

    /// Fills the rows of `out` that belong to this shard's ids, and leaves the others.
    pub fn lookup(&self, ids: &[i64], missing: Missing, out: &mut [f32]) -> Result<()> {
        let Summary { shard, shards, layout, .. } = &self.summary;
        let dimension = self.shape.dimension;
        let keys = ids.iter().map(|&id| Key::of(id)).zip(0_usize..);
        let mut own: Vec<_> = keys.filter(|(key, _)| key.shard(*shards) == *shard).collect();
        own.sort_unstable();
        let initial = Initial::new(layout);
        // In batches, since RocksDB pins a block for each row until its batch ends.
        for batch in own.chunks(4096) {
            let mut found = vec![false; batch.len()];
            self.store.read(batch.iter().map(|(key, _)| *key), |index, row| {
                self.shape.unpack(row, &mut out[batch[index].1 * dimension..][..dimension]);
                found[index] = true;
            })?;
            for (&(_, position), _) in batch.iter().zip(found).filter(|(_, found)| !found) {
                let (id, weights) = (ids[position], &mut out[position * dimension..][..dimension]);
                ensure!(missing != Missing::Error, RowNotFound, "id {id} has no row");
                if missing == Missing::Init { initial.fill(id, weights) } else { weights.fill(0.0) }
            }
        }
        Ok(())
    }

    /// Reads every row through RocksDB's own checksums, and counts them.
    pub fn check(&self, tick: Tick) -> Result<()> {
        let (mut found, mut outcome) = (0, Ok(()));
        self.store.scan(Key(0), |_, row| {
            found += 1;
            outcome = tick(size_of_val(row) as u64);
            outcome.is_ok()
        })?;
        outcome?;
        let Summary { shard, rows, .. } = self.summary;
        ensure!(found == rows, Corrupt, "shard {shard} of the checkpoint has {found} rows instead of {rows}");
        Ok(())
    }
}
