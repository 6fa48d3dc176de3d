//! RocksDB. A key is the big-endian [`Key`], and a [`value`] is the stored row.
//! Rows arrive only as sorted files, so the memtable and the write-ahead log stay empty.

mod ages;
mod value;

use std::fs::File;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use embank_api::key::Key;
use embank_api::{Code, Context, Result};
use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, BlockBasedTablePinningTier, Cache, DB, DBCompressionType,
    DEFAULT_COLUMN_FAMILY_NAME, ErrorKind, IngestExternalFileOptions, LogLevel, Options, ReadOptions,
    SstFileWriter, properties,
};

pub use ages::{Ages, Reading};
use value::Decoder;

use crate::config::Shape;
use crate::durable::{self, at};
use crate::system;

const DEFAULT_CACHE_BYTES: u64 = 32 << 20;
const FILE_BYTES: u64 = 64 << 20;
const COMPACT_AT_FILES: i32 = 20;
/// Every file in level 0 costs each read a filter check, and ingestion has no stall of its own.
const STALL_AT_FILES: u64 = 64;
/// From here files come in slowly, so that writers get many short waits instead of a long one.
const SLOW_AT_FILES: u64 = 48;
const SLOW_PAUSE: Duration = Duration::from_millis(150);
/// RocksDB can't cache indexes and filters without the rows' blocks, which are cached better above.
/// When only some reads may add to the cache, those blocks push out far less.
const READS_PER_CACHING_READ: u64 = 8;
/// The file that holds [`Store::contents`].
const CONTENTS: &str = "CONTENTS";

pub type Keys = RangeInclusive<Key>;

pub struct Store {
    /// In the order of their keys. A store that is written has one.
    parts: Vec<Part>,
    options: Options,
    cache: (Cache, u64),
    /// The first part's.
    folder: PathBuf,
    stored: Shape,
    /// The rows that reads give.
    cached: Shape,
    /// Set while expiry is on, before any row is written.
    pub ages: OnceLock<Ages>,
    contents: Mutex<Option<String>>,
    reads: AtomicU64,
    files: AtomicU64,
    /// How it reads, in words.
    pub path: String,
}

struct Part {
    last: Key,
    /// Empty only if RocksDB failed and can't be opened again yet.
    db: RwLock<Option<DB>>,
}

impl Part {
    fn db(&self) -> Result<MappedRwLockReadGuard<'_, DB>> {
        let closed = |_| Code::Unavailable.error("RocksDB failed, and can't be opened again yet");
        RwLockReadGuard::try_map(self.db.read(), Option::as_ref).map_err(closed)
    }
}

/// A file of rows that is ready to be ingested. Dropping it removes this name for it.
pub struct SortedFile(PathBuf);

impl SortedFile {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for SortedFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

fn checked<T>(result: Result<T, rocksdb::Error>, doing: &str) -> Result<T> {
    let corrupt = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Corruption);
    result.or_code(if corrupt { Code::Corrupt } else { Code::Unavailable }, doing)
}

/// Indexes and filters are in the cache, and in partitions so that a small cache still works. A whole
/// filter is ten times quicker to ask, so the few files that every read passes have those.
fn options(cache: &Cache, in_partitions: bool) -> Options {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(cache);
    // A read passes some twenty filters, and each false hit is a read of the disk.
    table.set_bloom_filter(14.0, false);
    table.set_cache_index_and_filter_blocks(true);
    table.set_unpartitioned_pinning_tier(BlockBasedTablePinningTier::All);
    if in_partitions {
        table.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
        table.set_partition_filters(true);
    }
    table.set_index_block_restart_interval(2);

    let mut options = Options::default();
    options.set_block_based_table_factory(&table);
    // Trained floats don't compress.
    options.set_compression_type(DBCompressionType::None);
    options.set_target_file_size_base(FILE_BYTES);
    options.set_max_bytes_for_level_base(COMPACT_AT_FILES as u64 * FILE_BYTES * 2);
    options.set_level_zero_file_num_compaction_trigger(COMPACT_AT_FILES);
    options.set_level_zero_slowdown_writes_trigger(2 * STALL_AT_FILES as i32);
    options.set_level_zero_stop_writes_trigger(2 * STALL_AT_FILES as i32);
    // With direct IO, a compaction has a buffer of this size for each file in level 0.
    options.set_compaction_readahead_size(512 << 10);
    // A whole file reaching the disk at once would hold up the journal's syncs.
    options.set_bytes_per_sync(1 << 20);
    options.set_max_open_files(4096);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(1);
    options
}

fn open_db(options: &Options, folder: &Path, writable: bool) -> Result<DB> {
    system::raise_open_file_limit();
    let family = [(DEFAULT_COLUMN_FAMILY_NAME, options.clone())];
    match writable {
        true => checked(DB::open_cf_with_opts(options, folder, family), "opening RocksDB"),
        false => checked(
            DB::open_cf_with_opts_for_read_only(options, folder, family, false),
            "opening a checkpoint",
        ),
    }
}

/// The parts of a store that has every key in one folder.
fn whole(folder: &Path) -> [(Key, &Path); 1] {
    [(Key(u64::MAX), folder)]
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Create,
    Write,
    /// Writes nothing to the folder, so any number of processes may do this at once.
    Read,
}

impl Store {
    pub fn create(folder: &Path, shape: Shape) -> Result<Self> {
        Self::open_with(&whole(folder), [shape; 2], DEFAULT_CACHE_BYTES, false, Access::Create)
    }

    pub fn open(folder: &Path, shape: Shape, cache_bytes: u64, direct_io: bool) -> Result<Self> {
        Self::open_with(&whole(folder), [shape; 2], cache_bytes, direct_io, Access::Write)
    }

    pub fn open_read_only(folder: &Path, shape: Shape) -> Result<Self> {
        Self::open_with(&whole(folder), [shape; 2], DEFAULT_CACHE_BYTES, false, Access::Read)
    }

    /// Reads several snapshots as one. Each comes with its last key, in order. `shapes` are those of
    /// the rows as stored, and as reads give them.
    pub fn open_parts(
        parts: &[(Key, &Path)],
        shapes: [Shape; 2],
        cache_bytes: u64,
        direct_io: bool,
    ) -> Result<Self> {
        // The snapshots' own name for their contents isn't one for these rows.
        let store = Self::open_with(parts, shapes, cache_bytes, direct_io, Access::Read)?;
        Ok(Self { contents: Mutex::new(None), ..store })
    }

    fn open_with(
        parts: &[(Key, &Path)],
        [stored, cached]: [Shape; 2],
        cache_bytes: u64,
        direct_io: bool,
        access: Access,
    ) -> Result<Self> {
        let folder = parts[0].1;
        let probe =
            || File::open(folder.join("CURRENT")).and_then(|file| system::reopen_direct(&file, false));
        let (direct, path) = match direct_io.then(probe) {
            None => (false, "through the page cache".into()),
            Some(Ok(_)) => (true, "direct IO".into()),
            Some(Err(error)) => {
                (false, format!("through the page cache, since direct IO is refused: {error}"))
            }
        };
        let cache = (Cache::new_hyper_clock_cache(cache_bytes as usize, 0), cache_bytes);
        let mut options = options(&cache.0, true);
        options.create_if_missing(access == Access::Create);
        options.set_use_direct_reads(direct);
        options.set_use_direct_io_for_flush_and_compaction(direct);
        if access == Access::Read {
            // With every file open from the start, a reader outlives the checkpoint's removal.
            options.set_max_open_files(-1);
        }
        let open = |&(last, folder): &(Key, &Path)| {
            Ok(Part { last, db: RwLock::new(Some(open_db(&options, folder, access != Access::Read)?)) })
        };
        Ok(Self {
            cache,
            parts: parts.iter().map(open).collect::<Result<_>>()?,
            options,
            folder: folder.into(),
            stored,
            cached,
            ages: OnceLock::new(),
            contents: Mutex::new(
                std::fs::read_to_string(folder.join(CONTENTS)).ok().filter(|name| name.len() == 32),
            ),
            reads: AtomicU64::new(0),
            files: AtomicU64::new(0),
            path,
        })
    }

    fn db(&self) -> Result<MappedRwLockReadGuard<'_, DB>> {
        self.parts[0].db()
    }

    /// RocksDB keeps an error, such as a full disk, until it is opened again. Where that fails too,
    /// it stays open for reading.
    fn change(&self, doing: &str, change: impl Fn(&DB) -> Result<(), rocksdb::Error>) -> Result<()> {
        let is_sound = |db: &DB| db.property_int_value(properties::BACKGROUND_ERRORS) == Ok(Some(0));
        if self.db().is_ok_and(|db| is_sound(&db) && change(&db).is_ok()) {
            return Ok(());
        }
        let mut db = self.parts[0].db.write();
        *db = None;
        match open_db(&self.options, &self.folder, true) {
            Ok(reopened) => checked(change(db.insert(reopened)), doing),
            Err(error) => {
                *db = open_db(&self.options, &self.folder, false).ok();
                Err(error)
            }
        }
    }

    /// Makes the cache that much smaller than it was opened with.
    pub fn lend_from_cache(&self, bytes: u64) {
        self.cache.0.clone().set_capacity((self.cache.1 - bytes) as usize);
    }

    /// A random name for exactly these rows, which copies of the store share. There is none from a
    /// change until the next copy is made.
    pub fn contents(&self) -> Option<String> {
        self.contents.lock().clone()
    }

    /// The size of the store's volume, and its free bytes.
    pub fn volume_bytes(&self) -> (u64, u64) {
        // A serving shard's folder is removed once it is open.
        let nearest = self.folder.ancestors().find_map(|folder| File::open(folder).ok());
        nearest.and_then(|folder| system::volume_bytes(&folder).ok()).unwrap_or_default()
    }

    /// Calls `found` with the position and row of each of the sorted keys that has one.
    pub fn read(&self, keys: impl Iterator<Item = Key>, mut found: impl FnMut(usize, &[f32])) -> Result<()> {
        let mut decoder = Decoder::new(self.stored, self.cached);
        self.read_values(keys, |position, value| decoder.row(value).map(|row| found(position, row)))
    }

    fn read_values(
        &self,
        keys: impl Iterator<Item = Key>,
        mut found: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let keys = Vec::from_iter(keys.map(|key| key.0.to_be_bytes()));
        let mut options = ReadOptions::default();
        // Hashed, so that the same stretch of keys doesn't always get the turn.
        options.fill_cache(
            Key::of(self.reads.fetch_add(1, Relaxed) as i64).0.is_multiple_of(READS_PER_CACHING_READ),
        );
        let mut first = 0;
        for part in &self.parts {
            let (db, end) = (part.db()?, keys.partition_point(|key| *key <= part.last.0.to_be_bytes()));
            let family = db.cf_handle(DEFAULT_COLUMN_FAMILY_NAME).expect("opened with this family");
            let values = db.batched_multi_get_cf_opt(family, &keys[first..end], true, &options);
            for (position, value) in (first..).zip(values) {
                checked(value, "reading RocksDB")?.iter().try_for_each(|value| found(position, value))?;
            }
            first = end;
        }
        Ok(())
    }

    /// Gives `visit` each row from `first` on, in the order of keys, until it answers false.
    pub fn scan(&self, first: Key, mut visit: impl FnMut(Key, &[f32]) -> bool) -> Result<()> {
        let mut decoder = Decoder::new(self.stored, self.cached);
        self.scan_values(first, |key, value| decoder.row(value).map(|row| visit(key, row)))
    }

    fn scan_values(&self, first: Key, mut visit: impl FnMut(Key, &[u8]) -> Result<bool>) -> Result<()> {
        for part in self.parts.iter().filter(|part| part.last >= first) {
            let mut read_options = ReadOptions::default();
            read_options.fill_cache(false);
            read_options.set_readahead_size(512 << 10);
            let db = part.db()?;
            let mut rows = db.raw_iterator_opt(read_options);
            rows.seek(first.0.to_be_bytes());
            while let Some((key, value)) = rows.item() {
                if !visit(
                    Key(u64::from_be_bytes(key.try_into().or_code(Code::Corrupt, "a stored key")?)),
                    value,
                )? {
                    return Ok(());
                }
                rows.next();
            }
            checked(rows.status(), "reading RocksDB")?;
        }
        Ok(())
    }

    pub fn count(&self, keys: &Keys) -> Result<u64> {
        let mut count = 0;
        self.scan_values(*keys.start(), |key, _| {
            count += u64::from(keys.contains(&key));
            Ok(keys.contains(&key))
        })?;
        Ok(count)
    }

    /// As [`Self::read`], with each row's stamp.
    pub fn read_stamps(
        &self,
        keys: impl Iterator<Item = Key>,
        mut found: impl FnMut(usize, Option<u32>),
    ) -> Result<()> {
        self.read_values(keys, |at, value| {
            value::split(self.stored, value).map(|(_, stamp)| found(at, stamp))
        })
    }

    /// As [`Self::scan`], with each row's stamp.
    pub fn scan_stamps(&self, first: Key, mut visit: impl FnMut(Key, Option<u32>) -> bool) -> Result<()> {
        self.scan_values(first, |key, value| {
            value::split(self.stored, value).map(|(_, stamp)| visit(key, stamp))
        })
    }

    /// The size of the files in use, superseded rows and deletes included.
    pub fn file_bytes(&self) -> Result<u64> {
        let bytes = self.db()?.property_int_value(properties::LIVE_SST_FILES_SIZE);
        checked(bytes, "asking RocksDB").map(Option::unwrap_or_default)
    }

    /// Rewrites the files that have these keys, without superseded rows and deletes.
    pub fn compact(&self, keys: &Keys) -> Result<()> {
        let [first, last] = [keys.start(), keys.end()].map(|key| Some(key.0.to_be_bytes()));
        self.db().map(|db| db.compact_range(first, last))
    }

    /// Abandons compactions, for a store that is about to be closed.
    pub fn stop_compacting(&self) {
        let _ = self.db().map(|db| db.cancel_all_background_work(false));
    }

    /// A cut ends sooner, and holds up less, if the compaction that its files call for comes after it.
    pub fn put_off_compaction(&self, is_put_off: bool) {
        let files = if is_put_off { 2 * COMPACT_AT_FILES } else { COMPACT_AT_FILES }.to_string();
        let _ = self.db().map(|db| db.set_options(&[("level0_file_num_compaction_trigger", &files)]));
    }

    /// Whether compaction must catch up before a file that has `waited` so long is ingested.
    pub fn is_behind(&self, waited: Duration) -> Result<bool> {
        let Ok(db) = self.db() else { return Ok(false) };
        let property = |name: &properties::PropName| checked(db.property_int_value(name), "asking RocksDB");
        // After a failed compaction nothing would catch up, and ingesting deals with the cause.
        let is_compacting = property(properties::NUM_RUNNING_COMPACTIONS)? != Some(0);
        let limit = if waited < SLOW_PAUSE { SLOW_AT_FILES } else { STALL_AT_FILES };
        Ok(is_compacting && property(&properties::num_files_at_level(0))? >= Some(limit))
    }

    fn new_file(&self) -> Result<SortedFile> {
        let path = self.folder.join(format!("incoming-{}", self.files.fetch_add(1, Relaxed)));
        durable::remove(&path).map(|()| SortedFile(path))
    }

    /// Writes at least one row or delete, sorted by key, durably.
    pub fn write_file<'a>(
        &self,
        sorted: impl Iterator<Item = (Key, Option<&'a [f32]>)>,
    ) -> Result<SortedFile> {
        // Whole filters stay in RAM, at about two bytes a row, and may take half of the cache.
        let pinned_bytes = SLOW_AT_FILES * 2 * sorted.size_hint().0 as u64;
        let options = options(&self.cache.0, pinned_bytes > self.cache.1 / 2);
        let (stamp, mut buffer) = (self.ages.get().map(Ages::stamp), Vec::new());
        self.write_file_with(&options, |file| {
            for (key, row) in sorted {
                match row.map(|row| value::join(bytemuck::cast_slice(row), stamp, &mut buffer)) {
                    Some(value) => file.put(key.0.to_be_bytes(), value)?,
                    None => file.delete(key.0.to_be_bytes())?,
                }
            }
            Ok(())
        })
    }

    fn write_file_with(
        &self,
        options: &Options,
        write: impl FnOnce(&mut SstFileWriter) -> Result<(), rocksdb::Error>,
    ) -> Result<SortedFile> {
        let (sorted, mut file) = (self.new_file()?, SstFileWriter::create(options));
        let written = file.open(sorted.path()).and_then(|()| write(&mut file)).and_then(|()| file.finish());
        checked(written, "writing rows for RocksDB").map(|()| sorted)
    }

    /// Another name for a file that [`Self::write_file`] once made.
    pub fn link_file(&self, path: &Path) -> Result<SortedFile> {
        let file = self.new_file()?;
        at(path, std::fs::hard_link(path, file.path())).map(|()| file)
    }

    pub fn ingest(&self, file: &SortedFile) -> Result<()> {
        *self.contents.lock() = None;
        let mut options = IngestExternalFileOptions::default();
        options.set_move_files(true);
        self.change("adding rows to RocksDB", |db| db.ingest_external_file_opts(&options, vec![file.path()]))
    }

    /// Adds the rows in `range` of the store in `source`, with their ages, and counts them.
    pub fn copy_from(&self, source: &Path, range: &Keys) -> Result<u64> {
        let clocks = Reading::of(source)?
            .map(|theirs| (theirs, self.ages.get_or_init(|| Ages::stopped_at(theirs.now)).read()));
        let restamp = |stamp| clocks.map(|(theirs, ours)| ours.now.saturating_sub(theirs.age(stamp)));
        let source = open_db(&options(&self.cache.0, true), source, false)?;
        let mut read_options = ReadOptions::default();
        read_options.fill_cache(false);
        let mut rows = source.raw_iterator_opt(read_options);
        rows.seek(range.start().0.to_be_bytes());
        let last = range.end().0.to_be_bytes();
        let wanted = |key: &[u8]| key <= &last[..];
        let (mut count, mut buffer) = (0, Vec::new());
        while rows.key().is_some_and(wanted) {
            self.ingest(&self.write_file_with(&self.options, |file| {
                while let Some((key, value)) =
                    rows.item().filter(|item| wanted(item.0) && file.file_size() < FILE_BYTES)
                {
                    // A damaged value stays one.
                    let (row, stamp) = value::split(self.stored, value)
                        .map_or((value, None), |(row, stamp)| (row, restamp(stamp)));
                    file.put(key, value::join(row, stamp, &mut buffer))?;
                    count += 1;
                    rows.next();
                }
                Ok(())
            })?)?;
        }
        checked(rows.status(), "reading a checkpoint")?;
        Ok(count)
    }

    /// Makes `folder` a durable, hard-linked copy. Nothing is ingested meanwhile.
    pub fn link_into(&self, folder: &Path) -> Result<()> {
        durable::remove(folder)?;
        self.change("linking RocksDB's files", |db| Checkpoint::new(db)?.create_checkpoint(folder))?;
        self.ages.get().iter().try_for_each(|ages| ages.read().write(folder))?;
        let name = || format!("{:016x}{:016x}", system::random(), system::random());
        let contents = self.contents.lock().get_or_insert_with(name).clone();
        durable::write(&folder.join(CONTENTS), contents.as_bytes())
    }
}
