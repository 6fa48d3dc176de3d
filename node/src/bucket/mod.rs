//! A table's checkpoints in object storage:
//!
//! ```text
//! <url>/<namespace>/<name>/<uid>/files/<hash>           shared by the checkpoints that hold it
//! <url>/<namespace>/<name>/<uid>/checkpoints/<id>.json  written last
//! ```

mod connect;
mod transfer;

use std::collections::HashSet;
use std::sync::Arc;

use embank_api::checkpoint::{CheckpointId, CheckpointManifest};
use embank_api::manifest::TableIdentity;
use embank_api::spec::{self, RestoreFrom};
use embank_api::{Code, Context, Result, ensure};
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};

pub use connect::Purpose;

/// No upload takes this long, so an older file that no manifest names was left by a failed one.
const ORPHAN_SECONDS: i64 = 24 * 60 * 60;

#[derive(Clone)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    root: Path,
    /// Of `root`.
    url: String,
}

impl Bucket {
    pub fn connect(store: &spec::ObjectStore, purpose: Purpose) -> Result<Self> {
        let (client, root) = connect::connect(store, purpose)?;
        Ok(Self { store: client, root, url: store.url.trim_end_matches('/').into() })
    }

    pub fn for_table(&self, table: &TableIdentity) -> Self {
        let root = self.root.clone().join(&*table.namespace).join(&*table.name).join(&*table.uid);
        Self { store: self.store.clone(), root, url: format!("{}/{table}", self.url) }
    }

    fn checked<T>(&self, result: object_store::Result<T>) -> Result<T> {
        let gone = matches!(result, Err(object_store::Error::NotFound { .. }));
        result.or_code(if gone { Code::NotFound } else { Code::Unavailable }, &self.url)
    }

    fn file(&self, hash: &str) -> Path {
        self.root.clone().join("files").join(hash)
    }

    fn manifest_path(&self, id: &CheckpointId) -> Path {
        self.root.clone().join("checkpoints").join(format!("{id}.json"))
    }

    pub fn manifest_url(&self, id: &CheckpointId) -> String {
        format!("{}/checkpoints/{id}.json", self.url)
    }

    async fn folders_in(&self, folder: Path, only: &Option<String>) -> Result<Vec<String>> {
        if let Some(only) = only {
            return Ok(vec![only.clone()]);
        }
        let listing = self.checked(self.store.list_with_delimiter(Some(&folder)).await)?;
        Ok(listing.common_prefixes.iter().filter_map(|path| path.filename().map(String::from)).collect())
    }

    /// The one table with checkpoints here that `source` can mean.
    pub async fn find_table(&self, source: &RestoreFrom) -> Result<TableIdentity> {
        let (name, url) = (&source.table, &self.url);
        let mut found = Vec::new();
        for namespace in self.folders_in(self.root.clone(), &source.namespace).await? {
            for uid in self.folders_in(self.root.clone().join(&*namespace).join(&**name), &source.uid).await?
            {
                let table = TableIdentity { namespace: namespace.clone(), name: name.clone(), uid };
                if !self.for_table(&table).checkpoint_ids().await?.is_empty() {
                    found.push(table);
                }
            }
        }
        let all = found.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        ensure!(
            found.len() < 2,
            InvalidConfig,
            "{url} has several tables named {name} ({all}); add namespace and uid"
        );
        found
            .pop()
            .ok_or_else(|| Code::NotFound.error(format!("{url} has no checkpoint of a table named {name}")))
    }

    /// Oldest first.
    pub async fn checkpoint_ids(&self) -> Result<Vec<CheckpointId>> {
        let listing =
            self.checked(self.store.list_with_delimiter(Some(&self.root.clone().join("checkpoints"))).await)?;
        let names =
            listing.objects.iter().filter_map(|object| object.location.filename()?.strip_suffix(".json"));
        let mut ids: Vec<CheckpointId> = names.filter_map(|name| name.to_owned().try_into().ok()).collect();
        ids.sort();
        Ok(ids)
    }

    pub async fn manifest(&self, id: &CheckpointId) -> Result<CheckpointManifest> {
        let bytes =
            self.checked(async { self.store.get(&self.manifest_path(id)).await?.bytes().await }.await)?;
        CheckpointManifest::parse(&bytes).map_err(|error| error.within(self.manifest_url(id)))
    }

    /// Makes the checkpoint exist. Its files are already here.
    pub async fn commit(&self, manifest: &CheckpointManifest) -> Result<()> {
        let id = &manifest.checkpoint.id;
        let json = serde_json::to_vec_pretty(manifest).or_code(Code::Internal, "writing a manifest")?;
        let created = self.store.put_opts(&self.manifest_path(id), json.into(), PutMode::Create.into()).await;
        // A create can take effect and still be reported as a failure.
        if created.is_err() && self.manifest(id).await.is_ok_and(|stored| stored == *manifest) {
            return Ok(());
        }
        self.checked(created).map(drop)
    }

    async fn remove(&self, path: &Path) -> Result<()> {
        match self.store.delete(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            outcome => self.checked(outcome),
        }
    }

    /// Removes checkpoints, then the files that no other one needs. No upload may run meanwhile,
    /// since it could be counting on one of those files.
    pub async fn delete(&self, doomed: &[CheckpointId]) -> Result<()> {
        let hashes =
            |manifest: CheckpointManifest| manifest.shards.into_iter().flatten().map(|file| file.hash);
        let (mut needed, mut released) = (HashSet::new(), HashSet::new());
        for id in doomed {
            // A damaged manifest can be deleted too. Its files go when they are old.
            released.extend(self.manifest(id).await.into_iter().flat_map(hashes));
            self.remove(&self.manifest_path(id)).await?;
        }
        for id in self.checkpoint_ids().await? {
            match self.manifest(&id).await {
                Ok(manifest) => needed.extend(hashes(manifest)),
                // Nothing can be restored from it, so it mustn't keep every file for ever.
                Err(error) if error.code == Code::Corrupt => tracing::warn!("{error}"),
                Err(error) => return Err(error),
            }
        }
        let files: Vec<_> =
            self.checked(self.store.list(Some(&self.root.clone().join("files"))).try_collect().await)?;
        for file in files {
            let hash = file.location.filename().unwrap_or_default();
            let is_old = jiff::Timestamp::now().as_second() - file.last_modified.timestamp() > ORPHAN_SECONDS;
            if !needed.contains(hash) && (is_old || released.contains(hash)) {
                self.remove(&file.location).await?;
            }
        }
        Ok(())
    }
}
