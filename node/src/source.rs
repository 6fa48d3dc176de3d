//! Reads a checkpoint with no server, from a data folder or a bucket.

use std::path::{Path, PathBuf};

use embank_api::checkpoint::{
    self, Checkpoint, CheckpointId, CheckpointManifest, LATEST, RowsQuery, StoredFile, Verified,
};
use embank_api::request::{Import, Missing};
use embank_api::spec::{self, RowLayout};
use embank_api::{Code, Context, Result, ensure};
use embank_engine::{Shelf, SnapshotReader, durable};
use tokio::task::block_in_place;

use crate::bucket::{Bucket, Pin, Purpose};
use crate::checkpoints::{CATALOG_FILE, Catalog};
use crate::effort::Progress;

/// Where one table's checkpoints are.
enum Archive {
    /// The table's folder in a data folder.
    Folder(PathBuf),
    Bucket(Bucket),
}

impl Archive {
    /// Also gives the checkpoint that the location itself names, if it does.
    async fn at(location: &spec::ObjectStore) -> Result<(Self, Option<CheckpointId>)> {
        let mut url = location.url.trim_end_matches('/').to_owned();
        if !url.contains("://") {
            let path = Path::new(&location.url).canonicalize().or_code(Code::NotFound, &location.url)?;
            if let Some((folder, id)) = table_folder(&path)? {
                return Ok((Self::Folder(folder), id));
            }
            url = reqwest::Url::from_file_path(path).expect("the path is absolute").into();
        }
        let manifest = url.rsplit_once("/checkpoints/").and_then(|(table, name)| {
            Some((table.to_owned(), name.strip_suffix(".json")?.to_owned().try_into().ok()?))
        });
        let (url, id) = manifest.map_or((url.clone(), None), |(table, id)| (table, Some(id)));
        let store = spec::ObjectStore { url, ..location.clone() };
        store.validate()?;
        let bucket = Bucket::connect(&store, Purpose::Restore, None)?;
        Ok((Self::Bucket(if id.is_some() { bucket } else { bucket.sole_table().await? }), id))
    }
}

/// Takes a data folder with one table, a table's folder, or a shard's part of a checkpoint.
fn table_folder(path: &Path) -> Result<Option<(PathBuf, Option<CheckpointId>)>> {
    let is_table = |folder: &Path| folder.join(CATALOG_FILE).is_file();
    let id = path.file_name().and_then(|name| name.to_str()?.to_owned().try_into().ok());
    if let Some(table) = path.ancestors().nth(3).filter(|table| id.is_some() && is_table(table)) {
        return Ok(Some((table.into(), id)));
    }
    if is_table(path) || !path.is_dir() {
        return Ok(is_table(path).then(|| (path.into(), None)));
    }
    let mut tables = durable::list(path)?;
    tables.retain(|(_, folder)| is_table(folder));
    let names = tables.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
    ensure!(tables.len() < 2, InvalidRequest, "{} has the tables {names}; name one's folder", path.display());
    Ok(tables.pop().map(|(_, folder)| (folder, None)))
}

fn listed_in(folder: &Path) -> Result<Vec<Checkpoint>> {
    Ok(Catalog::read(&folder.join(CATALOG_FILE))?.checkpoints().cloned().collect())
}

/// A checkpoint that has been found, and whose rows haven't been touched.
pub struct CheckpointSource {
    checkpoint: Checkpoint,
    layout: RowLayout,
    parts: Parts,
}

enum Parts {
    Local(Vec<Shelf>),
    Uploaded(Bucket, Box<CheckpointManifest>),
}

impl CheckpointSource {
    /// The checkpoints at a location such as [`Self::find`] takes, oldest first.
    pub async fn list(location: &spec::ObjectStore) -> Result<Vec<Checkpoint>> {
        match Archive::at(location).await?.0 {
            Archive::Folder(folder) => listed_in(&folder),
            Archive::Bucket(bucket) => bucket.checkpoints().await,
        }
    }

    /// The location's `url` may be a path too. It names a checkpoint, or a place with one table's
    /// checkpoints, where `which` chooses by id, name or step, and otherwise the newest is taken.
    pub async fn find(location: &spec::ObjectStore, which: Option<&str>) -> Result<Self> {
        let (archive, named) = Archive::at(location).await?;
        let url = &location.url;
        ensure!(named.is_none() || which.is_none(), InvalidRequest, "{url} already names a checkpoint");
        let wanted = named.as_ref().map(CheckpointId::as_str).or(which).unwrap_or(LATEST);
        match archive {
            Archive::Folder(folder) => Self::in_folder(&folder, wanted),
            Archive::Bucket(bucket) => {
                let manifest = bucket.find_manifest(wanted).await?;
                // The bucket may have been copied here from another.
                let url = Some(bucket.manifest_url(&manifest.checkpoint.id));
                let (checkpoint, layout) =
                    (Checkpoint { url, ..manifest.checkpoint.clone() }, manifest.layout);
                Ok(Self { checkpoint, layout, parts: Parts::Uploaded(bucket, manifest.into()) })
            }
        }
    }

    fn in_folder(folder: &Path, wanted: &str) -> Result<Self> {
        let checkpoint = checkpoint::select(&listed_in(folder)?, wanted)?.clone();
        let (id, place) = (&checkpoint.id, folder.display());
        let elsewhere = checkpoint.url.as_ref().map(|url| format!("; open {url}")).unwrap_or_default();
        let shelf = |shard: u32| {
            let shelf = Shelf::of(folder.join(format!("shard-{shard}")));
            let is_here = checkpoint.local && shelf.path(id).exists();
            ensure!(is_here, NotFound, "{place} doesn't hold shard {shard} of checkpoint {id}{elsewhere}");
            Ok(shelf)
        };
        let (layout, shards) = SnapshotReader::describe(&shelf(0)?.path(id))?;
        let parts = Parts::Local((0..shards).map(shelf).collect::<Result<_>>()?);
        Ok(Self { checkpoint, layout, parts })
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    pub fn layout(&self) -> RowLayout {
        self.layout
    }

    pub fn shards(&self) -> usize {
        match &self.parts {
            Parts::Local(shelves) => shelves.len(),
            Parts::Uploaded(_, manifest) => manifest.shards.len(),
        }
    }

    /// Reads all of it back.
    pub async fn verify(&self, progress: &Progress) -> Result<Verified> {
        let (checkpoint, bytes) = (self.checkpoint.clone(), self.checkpoint.bytes.unwrap_or_default());
        match &self.parts {
            Parts::Local(shelves) => {
                progress.expect(2 * bytes);
                for shelf in shelves {
                    let (shelf, id) = (shelf.clone(), checkpoint.id.clone());
                    progress.aside(move |tick| shelf.verify(&id, tick)).await?;
                }
                Ok(Verified { checkpoint, local_bytes: bytes, bucket_bytes: 0 })
            }
            Parts::Uploaded(bucket, manifest) => {
                progress.expect(bytes);
                let bucket_bytes = bucket.check(&manifest.shards.concat(), progress).await?;
                Ok(Verified { checkpoint, local_bytes: 0, bucket_bytes })
            }
        }
    }

    /// One in a bucket is downloaded whole, to `scratch` or else the system's temporary folder. That
    /// space is freed when the reader is dropped or its process ends.
    pub async fn open(self, scratch: Option<&Path>, progress: &Progress) -> Result<CheckpointReader> {
        let shards = match &self.parts {
            Parts::Local(shelves) => block_in_place(|| {
                shelves.iter().map(|shelf| SnapshotReader::open(&shelf.path(&self.checkpoint.id))).collect()
            }),
            Parts::Uploaded(bucket, manifest) => {
                let pin = bucket.pin(manifest).await?;
                let shards = download(bucket, &manifest.shards, scratch, progress).await;
                Pin::release(pin).await;
                shards
            }
        };
        Ok(CheckpointReader { checkpoint: self.checkpoint, layout: self.layout, shards: shards? })
    }
}

async fn download(
    bucket: &Bucket,
    shards: &[Vec<StoredFile>],
    scratch: Option<&Path>,
    progress: &Progress,
) -> Result<Vec<SnapshotReader>> {
    let scratch = scratch.map_or_else(std::env::temp_dir, Path::to_path_buf);
    let folder = tempfile::TempDir::with_prefix_in("embank-", &scratch)
        .or_code(Code::InvalidConfig, scratch.display())?;
    shards.iter().for_each(|files| progress.expect(StoredFile::total_bytes(files)));
    let mut readers = Vec::new();
    for (shard, files) in shards.iter().enumerate() {
        let part = folder.path().join(shard.to_string());
        bucket.download(files, &part, progress).await?;
        readers.push(block_in_place(|| SnapshotReader::open(&part))?);
    }
    Ok(readers)
}

/// An open checkpoint. Its methods block, and deleting the checkpoint doesn't disturb them.
pub struct CheckpointReader {
    checkpoint: Checkpoint,
    layout: RowLayout,
    shards: Vec<SnapshotReader>,
}

impl CheckpointReader {
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    pub fn layout(&self) -> RowLayout {
        self.layout
    }

    pub fn rows(&self, query: &RowsQuery) -> Result<Import<'static>> {
        let mut chunks =
            query.shards_left(self.shards.len() as u32).map(|shard| self.shards[shard as usize].rows(query));
        chunks
            .find(|chunk| !chunk.as_ref().is_ok_and(|rows| rows.ids.is_empty()))
            .unwrap_or(Ok(Import::default()))
    }

    /// Fills `out` with one row for each id.
    pub fn lookup(&self, ids: &[i64], missing: Missing, out: &mut [f32]) -> Result<()> {
        let (expected, given) = (ids.len() * self.layout.dimension as usize, out.len());
        ensure!(given == expected, InvalidRequest, "the result has {expected} numbers, not {given}");
        self.shards.iter().try_for_each(|shard| shard.lookup(ids, missing, out))
    }
}
