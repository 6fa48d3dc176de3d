//! How each move to another number of shards ended. Creating that object decides it, so all nodes
//! get one answer, whichever of them comes first.

use embank_api::checkpoint::{LATEST, MANIFEST_FORMAT};
use embank_api::reshard::Sharding;
use embank_api::{Code, Result};
use embank_engine::checked_json;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};

use super::{Bucket, fail_point};

#[derive(Serialize, Deserialize)]
struct Decision {
    format: u32,
    to: Sharding,
    committed: bool,
}

impl Bucket {
    fn move_path(&self, generation: u64) -> Path {
        self.path("moves", &format!("{generation}.json"))
    }

    async fn decision(&self, generation: u64) -> Result<Option<Decision>> {
        let path = self.move_path(generation);
        let bytes = self.found(async { self.store.get(&path).await?.bytes().await }.await)?;
        let decision = bytes.map(|bytes| checked_json::decode(&bytes, MANIFEST_FORMAT)).transpose();
        decision.map_err(|error| error.within(format_args!("{}/moves/{generation}.json", self.url)))
    }

    pub async fn has_committed(&self, to: Sharding) -> Result<bool> {
        Ok(self.decision(to.generation).await?.is_some_and(|it| it.committed && it.to == to))
    }

    /// Commits the move or gives it up, unless it is decided already. Tells whether it is committed.
    pub async fn decide(&self, to: Sharding, committed: bool) -> Result<bool> {
        let path = self.move_path(to.generation);
        let json = checked_json::encode(&Decision { format: MANIFEST_FORMAT, to, committed })?;
        fail_point("put", &path)?;
        let created = self.store.put_opts(&path, json.into(), PutMode::Create.into()).await;
        if created.is_err()
            && let Some(earlier) = self.decision(to.generation).await?
        {
            return Ok(earlier.committed);
        }
        self.reached(created).map(|_| committed)
    }

    pub async fn last_move(&self) -> Result<Option<Sharding>> {
        let listed = self.list("moves").await?;
        let names = listed.iter().filter_map(|it| it.location.filename()?.strip_suffix(".json"));
        let mut generations: Vec<u64> = names.filter_map(|name| name.parse().ok()).collect();
        generations.sort_unstable();
        for generation in generations.into_iter().rev() {
            if let Some(Decision { to, committed: true, .. }) = self.decision(generation).await? {
                return Ok(Some(to));
            }
        }
        Ok(None)
    }

    /// That of the last move, or else of the newest checkpoint.
    pub async fn sharding(&self) -> Result<Option<Sharding>> {
        if let Some(moved) = self.last_move().await? {
            return Ok(Some(moved));
        }
        match self.find_manifest(LATEST).await {
            Err(error) if error.code == Code::NotFound => Ok(None),
            found => found.map(|manifest| Some(Sharding::first(manifest.shards.len() as u32))),
        }
    }
}
