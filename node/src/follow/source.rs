//! Finds the checkpoints of the table that `spec.follow` names.

use std::sync::Arc;
use std::time::{Duration, Instant};

use embank_api::checkpoint::{CheckpointId, CheckpointManifest};
use embank_api::manifest::TableIdentity;
use embank_api::spec::RestoreFrom;
use embank_api::{Code, Result, ensure};

use crate::bucket::{Bucket, Purpose};

/// The library would retry for minutes, and the status would show no trouble meanwhile.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);
/// How soon a second table of the source's name is noticed.
const SEARCH_PAUSE: Duration = Duration::from_secs(60);

pub struct Source {
    follow: RestoreFrom,
    store: Option<Bucket>,
    /// The source's part of the bucket, and when it was found.
    table: Option<(Bucket, Instant)>,
    /// What a pin meant in a listing. Finding a name or a step reads every manifest.
    resolved: Option<(String, Vec<CheckpointId>, Arc<CheckpointManifest>)>,
}

pub fn is_of(follow: &RestoreFrom, table: &TableIdentity) -> bool {
    let allows = |wanted: &Option<String>, found| wanted.as_ref().is_none_or(|wanted| wanted == found);
    follow.table == table.name
        && allows(&follow.namespace, &table.namespace)
        && allows(&follow.uid, &table.uid)
}

impl Source {
    /// Fails only for what waiting can't mend, such as missing keys. A folder may yet appear.
    pub fn new(follow: RestoreFrom) -> Result<Self> {
        let store = match Bucket::connect(&follow.object_store, Purpose::Restore, None) {
            Err(error) if error.code == Code::NotFound => None,
            store => Some(store?),
        };
        Ok(Self { follow, store, table: None, resolved: None })
    }

    /// Each poll of a cloud is a request that is paid for.
    pub fn poll_pause(&self) -> Duration {
        Duration::from_millis(if self.follow.object_store.is_cloud() { 2000 } else { 250 })
    }

    /// The source's part of the bucket and its checkpoints, oldest first. There is at least one.
    pub async fn list(&mut self) -> Result<(Bucket, Vec<CheckpointId>)> {
        let listing = tokio::time::timeout(LISTING_TIMEOUT, self.search_and_list()).await;
        let url = &self.follow.object_store.url;
        listing
            .map_err(|_| Code::Unavailable.error(format!("{url} didn't answer within {LISTING_TIMEOUT:?}")))?
    }

    async fn search_and_list(&mut self) -> Result<(Bucket, Vec<CheckpointId>)> {
        let (table, found_at) = match self.table.take().filter(|(_, at)| at.elapsed() < SEARCH_PAUSE) {
            Some(known) => known,
            None => {
                let connect = || Bucket::connect(&self.follow.object_store, Purpose::Restore, None);
                let store = self.store.insert(self.store.clone().map_or_else(connect, Ok)?);
                (store.for_table(&store.find_table(&self.follow).await?), Instant::now())
            }
        };
        let ids = table.checkpoint_ids().await?;
        ensure!(!ids.is_empty(), NotFound, "{} has no checkpoint", table.url());
        self.table = Some((table.clone(), found_at));
        Ok((table, ids))
    }

    /// The checkpoint that a pin means among `ids`.
    pub async fn resolve(
        &mut self,
        table: &Bucket,
        ids: Vec<CheckpointId>,
        pin: &str,
    ) -> Result<Arc<CheckpointManifest>> {
        if let Some((.., manifest)) = self.resolved.as_ref().filter(|last| last.0 == pin && last.1 == ids) {
            return Ok(manifest.clone());
        }
        let manifest = Arc::new(table.find_manifest_or_pinned(pin).await?);
        self.resolved = Some((pin.into(), ids, manifest.clone()));
        Ok(manifest)
    }
}
