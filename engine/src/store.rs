//! RocksDB. A key is the big-endian [`Key`], and a value is the row's little-endian float32s.
//! Rows arrive only as sorted files, so the memtable and the write-ahead log stay empty.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use embank_api::key::Key;
use embank_api::{Code, Context, Result, ensure};
use rocksdb::checkpoint::Checkpoint;
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, DB, DBCompressionType, DEFAULT_COLUMN_FAMILY_NAME,
    ErrorKind, IngestExternalFileOptions, LogLevel, Options, ReadOptions, SstFileWriter, properties,
};

use crate::config::Shape;

/// Mostly for index and filter blocks: rows are cached above.
const BLOCK_CACHE_BYTES: usize = 128 << 20;
const FILE_BYTES: u64 = 64 << 20;
const COMPACT_AT_FILES: i32 = 20;
/// Every file in level 0 costs each read a filter check, and ingestion has no stall of its own.
const STALL_AT_FILES: u64 = 48;

pub struct Store {
    db: DB,
    options: Options,
    row_bytes: usize,
    /// Where the next sorted file is written.
    incoming: PathBuf,
}

fn checked<T>(result: Result<T, rocksdb::Error>, doing: &str) -> Result<T> {
    let corrupt = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Corruption);
    result.or_code(if corrupt { Code::Corrupt } else { Code::Unavailable }, doing)
}

fn options() -> Options {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(&Cache::new_hyper_clock_cache(BLOCK_CACHE_BYTES, 0));
    table.set_bloom_filter(10.0, false);
    // In partitions and in the cache, so that memory doesn't grow with the table.
    table.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
    table.set_partition_filters(true);
    table.set_cache_index_and_filter_blocks(true);
    table.set_pin_l0_filter_and_index_blocks_in_cache(true);

    let mut options = Options::default();
    options.set_block_based_table_factory(&table);
    // Trained floats don't compress.
    options.set_compression_type(DBCompressionType::None);
    options.set_target_file_size_base(FILE_BYTES);
    options.set_max_bytes_for_level_base(COMPACT_AT_FILES as u64 * FILE_BYTES * 2);
    options.set_level_zero_file_num_compaction_trigger(COMPACT_AT_FILES);
    options.set_level_zero_slowdown_writes_trigger(2 * STALL_AT_FILES as i32);
    options.set_level_zero_stop_writes_trigger(2 * STALL_AT_FILES as i32);
    // A whole file reaching the disk at once would hold up the journal's syncs.
    options.set_bytes_per_sync(1 << 20);
    options.set_max_open_files(512);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(1);
    options
}

/// Two large shards would use up the usual soft limit of 1024.
#[allow(unsafe_code)]
fn raise_open_file_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a valid struct.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(1 << 20));
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

impl Store {
    pub fn create(folder: &Path, shape: Shape) -> Result<Self> {
        let mut options = options();
        options.create_if_missing(true);
        Self::open_with(options, folder, shape)
    }

    pub fn open(folder: &Path, shape: Shape) -> Result<Self> {
        Self::open_with(options(), folder, shape)
    }

    /// Writes nothing to the folder, so any number of processes may do this at once.
    pub fn open_read_only(folder: &Path, shape: Shape) -> Result<Self> {
        raise_open_file_limit();
        let mut options = options();
        // With every file open from the start, a reader outlives the checkpoint's removal.
        options.set_max_open_files(-1);
        let family = [(DEFAULT_COLUMN_FAMILY_NAME, options.clone())];
        let db = DB::open_cf_with_opts_for_read_only(&options, folder, family, false);
        let db = checked(db, "opening a checkpoint")?;
        Ok(Self { db, options, row_bytes: shape.bytes(), incoming: folder.join("incoming") })
    }

    fn open_with(options: Options, folder: &Path, shape: Shape) -> Result<Self> {
        raise_open_file_limit();
        let family = [(DEFAULT_COLUMN_FAMILY_NAME, options.clone())];
        let db = checked(DB::open_cf_with_opts(&options, folder, family), "opening RocksDB")?;
        Ok(Self { db, options, row_bytes: shape.bytes(), incoming: folder.join("incoming") })
    }

    /// Calls `found` with the position and bytes of each of the sorted keys that has a row.
    pub fn read(&self, keys: impl Iterator<Item = Key>, mut found: impl FnMut(usize, &[u8])) -> Result<()> {
        let keys: Vec<_> = keys.map(|key| key.0.to_be_bytes()).collect();
        let family = self.db.cf_handle(DEFAULT_COLUMN_FAMILY_NAME).expect("opened with this family");
        for (position, value) in self.db.batched_multi_get_cf(family, &keys, true).into_iter().enumerate() {
            if let Some(value) = checked(value, "reading RocksDB")? {
                found(position, self.whole(&value)?);
            }
        }
        Ok(())
    }

    /// Gives `visit` each row from `first` on, in the order of keys, until it answers false.
    pub fn scan(&self, first: Key, mut visit: impl FnMut(Key, &[f32]) -> bool) -> Result<()> {
        let mut read_options = ReadOptions::default();
        read_options.fill_cache(false);
        read_options.set_readahead_size(1 << 20);
        let mut rows = self.db.raw_iterator_opt(read_options);
        rows.seek(first.0.to_be_bytes());
        // RocksDB's values aren't aligned.
        let mut row = vec![0.0; self.row_bytes / size_of::<f32>()];
        while let Some((key, value)) = rows.item() {
            let key = key.try_into().or_code(Code::Corrupt, "a stored key")?;
            bytemuck::cast_slice_mut(&mut row).copy_from_slice(self.whole(value)?);
            if !visit(Key(u64::from_be_bytes(key)), &row) {
                break;
            }
            rows.next();
        }
        checked(rows.status(), "reading RocksDB")
    }

    fn whole<'a>(&self, value: &'a [u8]) -> Result<&'a [u8]> {
        let (stored, expected) = (value.len(), self.row_bytes);
        ensure!(stored == expected, Corrupt, "a stored row has {stored} bytes instead of {expected}");
        Ok(value)
    }

    /// Whether compaction must catch up before more is ingested.
    pub fn is_behind(&self) -> Result<bool> {
        let property =
            |name: &properties::PropName| checked(self.db.property_int_value(name), "asking RocksDB");
        // After a failed compaction nothing would catch up, and ingesting reports the cause.
        let healthy = property(properties::BACKGROUND_ERRORS)? == Some(0);
        Ok(healthy && property(&properties::num_files_at_level(0))? >= Some(STALL_AT_FILES))
    }

    /// Adds at least one row or delete, sorted by key, as one durable file. One thread at a time.
    pub fn ingest<'a>(&self, sorted: impl Iterator<Item = (Key, Option<&'a [f32]>)>) -> Result<()> {
        self.ingest_with(|file| {
            for (key, row) in sorted {
                match row {
                    Some(row) => file.put(key.0.to_be_bytes(), bytemuck::cast_slice::<f32, u8>(row))?,
                    None => file.delete(key.0.to_be_bytes())?,
                }
            }
            Ok(())
        })
    }

    fn ingest_with(
        &self,
        write: impl FnOnce(&mut SstFileWriter) -> Result<(), rocksdb::Error>,
    ) -> Result<()> {
        // A failed attempt may have left this name as a second link to a live file.
        crate::durable::remove(&self.incoming)?;
        let mut file = SstFileWriter::create(&self.options);
        let written = file.open(&self.incoming).and_then(|()| write(&mut file)).and_then(|()| file.finish());
        checked(written, "writing rows for RocksDB")?;
        let mut options = IngestExternalFileOptions::default();
        options.set_move_files(true);
        checked(self.db.ingest_external_file_opts(&options, vec![&self.incoming]), "adding rows to RocksDB")
    }

    /// Adds the rows in `range` of the store in `source`, and counts them.
    pub fn copy_from(&self, source: &Path, range: &RangeInclusive<Key>) -> Result<u64> {
        let source = checked(DB::open_for_read_only(&options(), source, false), "opening a checkpoint")?;
        let mut read_options = ReadOptions::default();
        read_options.fill_cache(false);
        let mut rows = source.raw_iterator_opt(read_options);
        rows.seek(range.start().0.to_be_bytes());
        let last = range.end().0.to_be_bytes();
        let wanted = |key: &[u8]| key <= &last[..];
        let mut count = 0;
        while rows.key().is_some_and(wanted) {
            self.ingest_with(|file| {
                while let Some((key, row)) =
                    rows.item().filter(|item| wanted(item.0) && file.file_size() < FILE_BYTES)
                {
                    file.put(key, row)?;
                    count += 1;
                    rows.next();
                }
                Ok(())
            })?;
        }
        checked(rows.status(), "reading a checkpoint")?;
        Ok(count)
    }

    /// Makes `folder` a durable, hard-linked copy.
    pub fn link_into(&self, folder: &Path) -> Result<()> {
        crate::durable::remove(folder)?;
        checked(
            Checkpoint::new(&self.db).and_then(|copier| copier.create_checkpoint(folder)),
            "linking RocksDB's files",
        )
    }
}
