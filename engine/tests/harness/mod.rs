//! What the CPU and GPU tests share. Each scenario takes the `caches` of the table to run it on.

pub mod cases;
pub mod lifecycle;
pub mod maths;
pub mod model;
pub mod reference;
pub mod serving;
pub mod tiers;

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use embank_api::checkpoint::CheckpointId;
use embank_api::manifest;
use embank_api::request::{Lookup, Missing, Update, Write};
use embank_api::stats::CacheStats;
use embank_engine::{Folder, Seed, Shard, ShardConfig, Tuning, Workers};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Ids that other systems reserve, or that a float or a narrower integer would merge.
pub const AWKWARD_IDS: [i64; 9] = [0, -1, -2, -3, 1 << 53, (1 << 53) + 1, 1 << 32, i64::MIN, i64::MAX];

static WORKERS: LazyLock<Arc<Workers>> = LazyLock::new(|| Arc::new(Workers::new(NonZero::new(3)).unwrap()));

/// A table's folder and settings, with bounds so small that a few rows cross them all.
pub struct Fixture {
    pub config: ShardConfig,
    /// The shards' clock, which only [`Self::wait`] moves.
    seconds: Arc<AtomicU64>,
    _folder: TempDir,
}

impl Fixture {
    pub fn new(spec: Value) -> Self {
        let mut fixture = Self::full_size(spec);
        let row_bytes = 4 * fixture.config.table.spec.dimension as usize + 48;
        let journal_bytes = 2000 * row_bytes as u64;
        fixture.config.tuning = Tuning {
            journal_bytes,
            run_bytes: 100 * row_bytes,
            chunk_rows: 16,
            bulk_bytes: 10 * row_bytes,
            retry_keys: 1 << 16,
            ..fixture.config.tuning
        };
        fixture
    }

    pub fn full_size(spec: Value) -> Self {
        let document = json!({"apiVersion": manifest::API_VERSION, "kind": manifest::KIND, "metadata": {"name": "t"}, "spec": spec});
        let table = manifest::parse(&document.to_string()).unwrap().remove(0);
        let folder = TempDir::new().unwrap();
        let mut config = ShardConfig::new(table, 0, folder.path().into(), WORKERS.clone());
        let seconds = Arc::new(AtomicU64::new(1_800_000_000));
        let read = seconds.clone();
        config.clock = Arc::new(move || Duration::from_secs(read.load(Relaxed)));
        config.tuning.expires_unasked = false;
        Self { config, seconds, _folder: folder }
    }

    pub fn wait(&self, seconds: u64) {
        self.seconds.fetch_add(seconds, Relaxed);
    }

    pub fn open(&self) -> Table {
        self.open_shard(self.config.shard)
    }

    pub fn open_shard(&self, shard: u32) -> Table {
        Table {
            shard: Shard::open(ShardConfig { shard, ..self.config.clone() }).unwrap(),
            dimension: self.config.table.spec.dimension as usize,
        }
    }

    pub fn state_len(&self) -> usize {
        let spec = &self.config.table.spec;
        spec.optimizer.kind.state_len(spec.dimension as usize)
    }

    pub fn path(&self, inside: &str) -> PathBuf {
        self.config.data_dir.join("t/shard-0").join(inside)
    }

    pub fn checkpoint_folder(&self, shard: u32, id: &CheckpointId) -> PathBuf {
        self.config.data_dir.join(format!("t/shard-{shard}/checkpoints/{id}"))
    }

    /// A table like this one, in a new folder, made from one of its checkpoints.
    pub fn restored(&self, id: &CheckpointId) -> Self {
        let folder = TempDir::new().unwrap();
        let config =
            ShardConfig { data_dir: folder.path().into(), observer: Arc::new(|_| {}), ..self.config.clone() };
        let seed = Seed { origin: id.to_string(), parts: vec![self.checkpoint_folder(0, id)] };
        Folder::lock(&config).unwrap().create(Some(seed)).unwrap();
        Self { config, seconds: self.seconds.clone(), _folder: folder }
    }
}

pub fn checkpoint_id(number: usize) -> CheckpointId {
    format!("20270101-{number:06}-000").try_into().unwrap()
}

/// A shard with shorthands that must succeed. Dropping it is a crash.
pub struct Table {
    pub shard: Shard,
    pub dimension: usize,
}

impl Table {
    pub fn read(&self, lookup: &Lookup) -> embank_api::Result<Vec<f32>> {
        let mut out = vec![f32::NAN; lookup.result_rows() * self.dimension];
        self.shard.lookup(lookup, &mut out).map(|()| out)
    }

    pub fn get(&self, ids: &[i64]) -> Vec<f32> {
        self.read(&Lookup::of(ids)).unwrap()
    }

    /// Those that have a row.
    pub fn existing(&self, ids: &[i64]) -> Vec<i64> {
        let has_row = |&id: &i64| match self.read(&Lookup { missing: Missing::Error, ..Lookup::of(&[id]) }) {
            Err(error) if error.code == embank_api::Code::RowNotFound => false,
            read => !read.unwrap().is_empty(),
        };
        ids.iter().copied().filter(has_row).collect()
    }

    pub fn put(&self, ids: &[i64], values: &[f32]) {
        self.shard.write(&Write::Put { ids: ids.into(), values: values.into() }, None).unwrap();
    }

    pub fn update(&self, ids: &[i64], gradients: &[f32]) {
        self.shard.write(&update(ids, gradients), None).unwrap();
    }

    pub fn rows(&self) -> u64 {
        self.shard.status().rows
    }

    pub fn stats(&self, tier: &str) -> CacheStats {
        self.shard.status().caches[tier]
    }

    /// Stops cleanly.
    pub fn close(self) {
        self.shard.close().unwrap();
    }

    pub fn checkpoint(&self, number: usize) -> CheckpointId {
        let id = checkpoint_id(number);
        self.shard.begin_checkpoint(&id).unwrap();
        self.shard.local_checkpoint(&id).unwrap();
        id
    }
}

pub fn update<'a>(ids: &'a [i64], gradients: &'a [f32]) -> Write<'a> {
    Write::Update(Update { ids: ids.into(), gradients: gradients.into(), ..Update::default() })
}

#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let pause = || std::thread::sleep(Duration::from_millis(10));
    assert!(
        (0..6000).any(|_| condition() || {
            pause();
            false
        }),
        "it never happened"
    );
}
