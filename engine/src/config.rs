use std::path::PathBuf;
use std::sync::Arc;

use embank_api::manifest::TableDefinition;
use embank_api::spec::{Budget, RowLayout, TableSpec};

use crate::Workers;

#[derive(Clone)]
pub struct ShardConfig {
    pub table: TableDefinition,
    pub shard: u32,
    /// Holds a folder for each table.
    pub data_dir: PathBuf,
    /// A file on another disk whose presence means that the shard was created before.
    pub created_marker: Option<PathBuf>,
    pub workers: Arc<Workers>,
    pub tuning: Tuning,
    /// Called at each [`Moment`] with no lock held, so that a test can keep a thread there.
    pub observer: Arc<dyn Fn(Moment) + Send + Sync>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// The flusher has taken a run, and is about to write it.
    BeforeWriteBack,
    /// A lookup has fetched rows, and is about to cache them.
    BeforeFill,
    /// A cut has marked the dirty rows, and is about to write them.
    BeforeSweep,
}

impl ShardConfig {
    pub fn new(table: TableDefinition, shard: u32, data_dir: PathBuf, workers: Arc<Workers>) -> Self {
        Self {
            tuning: Tuning::of(&table.spec),
            created_marker: None,
            table,
            shard,
            data_dir,
            workers,
            observer: Arc::new(|_| {}),
        }
    }
}

/// The bounds of a shard. Tests shrink them, so that small tables cross every one.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The journal is trimmed at this size, and writers wait at twice it.
    pub journal_bytes: u64,
    /// The size of one run of the write-back queue, which holds four at most.
    pub run_bytes: usize,
    /// The most rows handled in one hold of the memory tier's lock.
    pub chunk_rows: usize,
    /// The most idempotency keys held at once.
    pub retry_keys: usize,
}

impl Tuning {
    pub fn of(spec: &TableSpec) -> Self {
        let row_bytes = Shape::of(&spec.layout()).bytes();
        let bytes = |budget| match budget {
            Budget::Bytes(bytes) => bytes,
            Budget::Rows(rows) => u64::from(rows) * row_bytes as u64,
        };
        let caches = &spec.caches;
        let cache_bytes =
            bytes(caches.memory.budget()) + caches.gpu.as_ref().map_or(0, |gpu| bytes(gpu.budget()));
        Self {
            // A trim may write every cached row, so a larger cache is trimmed less often.
            journal_bytes: cache_bytes.clamp(64 << 20, 4 << 30),
            run_bytes: (cache_bytes / 16).clamp(16 << 20, 64 << 20) as usize,
            chunk_rows: ((32 << 20) / row_bytes).min(1 << 17),
            retry_keys: 1 << 22,
        }
    }
}

/// A stored row is its weights, then its optimiser state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub dimension: usize,
    pub state_len: usize,
}

impl Shape {
    pub fn of(layout: &RowLayout) -> Self {
        let dimension = layout.dimension as usize;
        Self { dimension, state_len: layout.optimizer.state_len(dimension) }
    }

    pub fn width(self) -> usize {
        self.dimension + self.state_len
    }

    pub fn bytes(self) -> usize {
        self.width() * size_of::<f32>()
    }

    /// Gives a stored row's weights as float32, and its state.
    pub fn unpack<'a>(self, row: &'a [f32], weights: &mut [f32]) -> &'a [f32] {
        let (stored, state) = row.split_at(self.dimension);
        weights.copy_from_slice(stored);
        state
    }
}
