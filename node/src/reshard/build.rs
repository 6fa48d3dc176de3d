//! Makes a node's new shards from a checkpoint of the old ones.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use embank_api::checkpoint::{CheckpointId, CheckpointManifest, StoredFile};
use embank_api::plan::Plan;
use embank_api::spec::{Policy, TableSpec};
use embank_api::status::Knowledge;
use embank_api::{Result, ensure};
use embank_engine::durable::{self, at};
use embank_engine::{Folder, Seed, Shelf, Succession, fail_point};
use tokio::task::block_in_place;

use super::Member;
use super::steps::Attempt;
use crate::effort::patiently;

/// For each old shard, where its part of the checkpoint that was fetched last is, and its files.
pub type Fetched = BTreeMap<usize, (PathBuf, Vec<StoredFile>)>;

/// A shard that failed this couldn't open, and by then the move would be committed.
fn check_fits(spec: &TableSpec, rows: u64) -> Result<()> {
    let (plan, caches) = (Plan::of(spec)?, &spec.caches);
    let tiers = [
        caches.gpu.as_ref().map(|gpu| ("gpu", gpu.policy, plan.gpu_rows)),
        Some(("memory", caches.memory.policy, plan.memory_rows)),
        caches.ssd.as_ref().zip(plan.ssd).map(|(ssd, layout)| ("ssd", ssd.policy, layout.capacity)),
    ];
    for (tier, policy, limit) in tiers.into_iter().flatten() {
        ensure!(
            policy != Policy::Full || rows <= limit,
            InvalidConfig,
            "spec.caches.{tier} has policy full and holds {limit} rows, but a new shard has {rows}"
        );
    }
    Ok(())
}

fn link(from: &Path, to: &Path) -> Result<()> {
    at(to, std::fs::hard_link(from, to))
}

impl Member {
    async fn manifest(&self, attempt: &Attempt, id: &CheckpointId) -> Result<CheckpointManifest> {
        let bucket = self.bucket(attempt.to.first_birth)?;
        patiently(|| bucket.manifest(id)).await
    }

    /// Gives the folder of each old shard that this node's new ones need.
    async fn fetch(
        &self,
        attempt: &Attempt,
        manifest: &CheckpointManifest,
    ) -> Result<BTreeMap<usize, PathBuf>> {
        let (to, id) = (attempt.to, &manifest.checkpoint.id);
        let (bucket, old) = (self.bucket(to.first_birth)?, self.table()?.config().own_shards());
        let new = self.config.with_shards(to.shards).own_shards();
        let (mut fetched, mut parts) = (attempt.fetched.lock().await, BTreeMap::new());
        let mut downloads = Vec::new();
        for source in new.flat_map(|shard| manifest.sources(shard, to.shards)).collect::<BTreeSet<_>>() {
            let here = Shelf::of(self.site.shard_folder(source as u32)).path(id);
            if old.contains(&(source as u32)) && here.exists() {
                parts.insert(source, here);
                continue;
            }
            let (earlier, known) = fetched.remove(&source).unzip();
            let is_known = |file: &StoredFile| known.iter().flatten().any(|it| it == file);
            let (kept, missing): (Vec<_>, Vec<_>) =
                manifest.shards[source].iter().cloned().partition(is_known);
            attempt.progress.expect(StoredFile::total_bytes(&missing));
            downloads.push((source, earlier, kept, missing));
        }
        for (source, earlier, kept, missing) in downloads {
            let part = self.site.scratch(to).join(format!("{id}.{source}"));
            bucket.download(&missing, &part, &attempt.progress).await?;
            if let Some(earlier) = earlier {
                block_in_place(|| {
                    kept.iter()
                        .try_for_each(|file| link(&earlier.join(&file.name), &part.join(&file.name)))?;
                    durable::remove(&earlier)
                })?;
            }
            fetched.insert(source, (part.clone(), manifest.shards[source].clone()));
            parts.insert(source, part);
        }
        Ok(parts)
    }

    /// So that only what changes after this checkpoint is downloaded while writes wait.
    pub(super) async fn fetch_ahead(&self, attempt: &Attempt, id: &CheckpointId) -> Result<()> {
        let (_working, manifest) = (self.working.lock().await, self.manifest(attempt, id).await?);
        let mean_rows = manifest.checkpoint.rows.unwrap_or_default() / u64::from(attempt.to.shards);
        check_fits(&self.config.table.spec, mean_rows)?;
        self.fetch(attempt, &manifest).await.map(drop)
    }

    pub(super) async fn build(&self, attempt: &Attempt, id: &CheckpointId) -> Result<()> {
        // A copy can't be interrupted, so its thread keeps the folder until it has ended.
        let working = Arc::new(self.working.clone().lock_owned().await);
        let (to, manifest) = (attempt.to, self.manifest(attempt, id).await?);
        let parts = self.fetch(attempt, &manifest).await?;
        let births = vec![to.first_birth.unwrap_or_default(); to.shards as usize];
        let knowledge = Knowledge { births, ..manifest.knowledge.clone() };
        let bytes = manifest.checkpoint.rows.unwrap_or_default() * manifest.layout.row_bytes() as u64;
        let new = self.config.with_shards(to.shards).own_shards();
        attempt.progress.expect(bytes / u64::from(to.shards) * new.len() as u64);
        for shard in new {
            // The list of checkpoints is tied to shard 0's folder by this.
            let made = match self.table()?.shards().local().next().filter(|_| shard == 0) {
                Some(first) => first.slot.past()?.made,
                None => knowledge.epoch.number,
            };
            let succession = Succession { generation: to.generation, knowledge: knowledge.clone(), made };
            let parts = manifest.sources(shard, to.shards).map(|source| parts[&source].clone()).collect();
            let seed = Seed { origin: format!("{}/{id}", manifest.table), parts };
            let (config, working) = (self.site.building(&self.config, to, shard), working.clone());
            let copy = attempt.progress.aside(move |tick| {
                let _working = working;
                fail_point(format_args!("move copy"))?;
                Folder::lock(&config)?.succeed(seed, &succession, tick)
            });
            check_fits(&self.config.table.spec, copy.await?)?;
        }
        Ok(())
    }
}
