//! Moves a checkpoint's files between a folder and the bucket, in bounded memory.

use std::path::{Path, PathBuf};

use embank_api::checkpoint::StoredFile;
use embank_api::{Code, Context, Result, ensure};
use embank_engine::durable::{self, at};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::buffered::BufWriter;
use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufReader};

use super::Bucket;

const FILES_AT_ONCE: usize = 4;
const PART_BYTES: usize = 8 << 20;

impl Bucket {
    /// Uploads those of the named files that the bucket lacks.
    pub async fn upload(&self, files: Vec<(String, PathBuf)>) -> Result<Vec<StoredFile>> {
        stream::iter(files)
            .map(|(name, path)| self.upload_file(name, path))
            .buffered(FILES_AT_ONCE)
            .try_collect()
            .await
    }

    async fn upload_file(&self, name: String, path: PathBuf) -> Result<StoredFile> {
        let hashed = path.clone();
        let hashing = tokio::task::spawn_blocking(move || {
            let mut hasher = blake3::Hasher::new();
            hasher.update_reader(std::fs::File::open(hashed)?)?;
            Ok((hasher.finalize().to_string(), hasher.count()))
        });
        let (hash, bytes) = at(&path, hashing.await.or_code(Code::Internal, "hashing a file")?)?;
        let object = self.file(&hash);
        match self.store.head(&object).await {
            Ok(stored) if stored.size == bytes => return Ok(StoredFile { name, hash, bytes }),
            Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
            Err(error) => return self.checked(Err(error)),
        }
        let mut reader = BufReader::with_capacity(1 << 20, at(&path, File::open(&path).await)?);
        let mut writer =
            BufWriter::with_capacity(self.store.clone(), object, PART_BYTES).with_max_concurrency(2);
        let doing = format!("uploading {name} to {}", self.url);
        if let Err(error) = tokio::io::copy_buf(&mut reader, &mut writer).await {
            // Parts that stayed would be paid for, unseen.
            let _ = writer.abort().await;
            return Err(error).or_code(Code::Unavailable, doing);
        }
        writer.shutdown().await.or_code(Code::Unavailable, doing)?;
        Ok(StoredFile { name, hash, bytes })
    }

    /// Fills `folder` with durable copies, each checked against its hash.
    pub async fn download(&self, files: &[StoredFile], folder: &Path) -> Result<()> {
        tokio::task::block_in_place(|| durable::create_folder(folder))?;
        let downloads: Vec<_> =
            files.iter().map(|file| self.download_file(file, folder.join(&file.name))).collect();
        stream::iter(downloads).buffer_unordered(FILES_AT_ONCE).try_collect().await
    }

    async fn download_file(&self, stored: &StoredFile, path: PathBuf) -> Result<()> {
        let (object, url) = (self.file(&stored.hash), format!("{}/files/{}", self.url, stored.hash));
        let size = self.checked(self.store.head(&object).await)?.size;
        ensure!(size == stored.bytes, Corrupt, "{url} has {size} bytes instead of {}", stored.bytes);
        let mut file = at(&path, File::create(&path).await)?;
        let mut hasher = blake3::Hasher::new();
        // By ranges, since the library's time-out covers a whole body.
        for start in (0..size).step_by(PART_BYTES) {
            let part = self
                .checked(self.store.get_range(&object, start..size.min(start + PART_BYTES as u64)).await)?;
            hasher.update(&part);
            at(&path, file.write_all(&part).await)?;
        }
        ensure!(hasher.finalize().to_string() == stored.hash, Corrupt, "{url} doesn't match its hash");
        at(&path, file.flush().await)?;
        at(&path, file.sync_all().await)
    }
}
