//! Downloads what one shard needs of a checkpoint, which may have another number of shards.

use std::path::{Path, PathBuf};

use embank_api::Result;
use embank_api::checkpoint::{CheckpointManifest, StoredFile};
use embank_engine::Stamp;

use super::Bucket;
use crate::effort::Progress;

impl Bucket {
    /// Puts those of the checkpoint's shards whose keys overlap this one's into `folder`.
    pub async fn download_parts(
        &self,
        manifest: &CheckpointManifest,
        shard: &Stamp,
        folder: &Path,
        progress: &Progress,
    ) -> Result<Vec<PathBuf>> {
        let sources = manifest.sources(shard.shard(), shard.shards());
        manifest.shards[sources.clone()].iter().for_each(|it| progress.expect(StoredFile::total_bytes(it)));
        let mut parts = Vec::new();
        for source in sources {
            let part = folder.join(source.to_string());
            self.download(&manifest.shards[source], &part, progress).await?;
            parts.push(part);
        }
        Ok(parts)
    }
}
