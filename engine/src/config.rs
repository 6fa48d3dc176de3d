use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use embank_api::manifest::TableDefinition;
use embank_api::plan::Plan;
use embank_api::spec::{Dtype, RowLayout, TableSpec};
use embank_api::{Result, ensure};

use crate::Workers;

/// The time since 1970. It never goes back.
pub type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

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
    /// What rows age by.
    pub clock: Clock,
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
    /// Expiry has found old rows in the store, and is about to delete them.
    BeforeExpiry,
}

impl ShardConfig {
    pub fn new(table: TableDefinition, shard: u32, data_dir: PathBuf, workers: Arc<Workers>) -> Self {
        let (time_of_day, start) = (UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now());
        Self {
            tuning: Tuning::of(&table.spec),
            clock: Arc::new(move || time_of_day + start.elapsed()),
            created_marker: None,
            table,
            shard,
            data_dir,
            workers,
            observer: Arc::new(|_| {}),
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let TableDefinition { identity, spec } = &self.table;
        identity.validate()?;
        spec.validate()?;
        let (shard, shards, name) = (self.shard, spec.shards, &identity.name);
        ensure!(shard < shards, InvalidConfig, "there is no shard {shard}: table {name} has {shards}");
        Ok(())
    }

    /// The SSD tier's file.
    pub fn cache_file(&self) -> PathBuf {
        let directory = self.table.spec.caches.ssd.as_ref().and_then(|ssd| ssd.directory.as_ref());
        self.cache_file_in(directory.map_or(&self.data_dir, |directory| directory.as_ref()))
    }

    /// Where a clean stop leaves the hot rows. That is the SSD tier's file, unless there is none or
    /// its volume goes with the pod.
    pub(crate) fn hot_file(&self) -> PathBuf {
        match &self.table.spec.caches.ssd {
            Some(ssd) if ssd.storage_class_name.is_none() => self.cache_file(),
            _ => self.cache_file_in(&self.data_dir),
        }
    }

    fn cache_file_in(&self, folder: &Path) -> PathBuf {
        folder.join(&self.table.identity.name).join(format!("shard-{}.cache", self.shard))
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
    /// A smaller import is applied as a put, since it would make a file too small.
    pub bulk_bytes: usize,
    /// The most idempotency keys held at once.
    pub retry_keys: usize,
    /// Whether the SSD tier tries these.
    pub direct_io: bool,
    pub io_uring: bool,
    /// Otherwise rows expire only in [`crate::Shard::expire`].
    pub expires_unasked: bool,
}

impl Tuning {
    pub fn of(spec: &TableSpec) -> Self {
        // A spec that has no plan is refused when the shard opens.
        let (journal_bytes, run_bytes) =
            Plan::of(spec).map_or((0, 0), |plan| (plan.journal_bytes, plan.run_bytes));
        let shape = Shape::of(&spec.layout());
        Self {
            journal_bytes,
            run_bytes: run_bytes as usize,
            chunk_rows: ((32 << 20) / shape.bytes().max(4 * shape.dimension)).min(1 << 17),
            bulk_bytes: 4 << 20,
            retry_keys: 1 << 22,
            direct_io: true,
            io_uring: true,
            expires_unasked: true,
        }
    }
}

/// A stored row is its weights, then its optimiser state. Whatever the dtype, rows are moved as
/// 32-bit words, in arrays of `f32`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub dimension: usize,
    pub dtype: Dtype,
    /// The words that hold the weights.
    pub weight_len: usize,
    pub state_len: usize,
}

impl Shape {
    pub fn of(layout: &RowLayout) -> Self {
        let (dimension, dtype) = (layout.dimension as usize, layout.dtype);
        Self {
            dimension,
            dtype,
            weight_len: dtype.words(dimension),
            state_len: layout.optimizer.state_len(dimension),
        }
    }

    pub fn width(self) -> usize {
        self.weight_len + self.state_len
    }

    pub fn bytes(self) -> usize {
        self.width() * size_of::<f32>()
    }

    /// Gives a stored row's weights as float32, and its state.
    pub fn unpack<'a>(self, row: &'a [f32], weights: &mut [f32]) -> &'a [f32] {
        let (stored, state) = row.split_at(self.weight_len);
        crate::maths::unpack(self.dtype, stored, weights);
        state
    }
}

/// What a read gives of each row.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// As float32.
    Weights,
    Stored,
}

impl Form {
    pub fn width(self, shape: Shape) -> usize {
        if self == Self::Weights { shape.dimension } else { shape.width() }
    }
}
