//! A table's checkpoints in object storage:
//!
//! ```text
//! <url>/<namespace>/<name>/<uid>/files/<hash>           a piece, shared by the checkpoints that hold it
//! <url>/<namespace>/<name>/<uid>/checkpoints/<id>.json  a manifest, written last
//! <url>/<namespace>/<name>/<uid>/pins/<id>.<n>.json     a copy of one, while somebody downloads its pieces
//! <url>/<namespace>/<name>/<uid>/moves/<n>.json         how a move to another number of shards ended
//! ```

mod collect;
mod connect;
mod moves;
mod parts;
mod pin;
mod transfer;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use embank_api::checkpoint::{self, Checkpoint, CheckpointId, CheckpointManifest, MANIFEST_FORMAT};
use embank_api::manifest::TableIdentity;
use embank_api::spec::{self, ByteSize, RestoreFrom};
use embank_api::{Code, Context, Result, ensure};
use embank_engine::checked_json;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use tokio::task::block_in_place;

pub use connect::Purpose;
pub use pin::Pin;
pub use transfer::{Tags, Uploaded};

const MANIFESTS_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    root: Path,
    /// Of `root`.
    url: String,
    /// Of `root`, if it is on a file system.
    folder: Option<PathBuf>,
    traffic: Arc<transfer::Traffic>,
}

fn fail_point(action: &str, path: &Path) -> Result<()> {
    block_in_place(|| embank_engine::fail_point(format_args!("{action} {path}")))
}

impl Bucket {
    pub fn connect(
        store: &spec::ObjectStore,
        purpose: Purpose,
        upload_rate: Option<ByteSize>,
    ) -> Result<Self> {
        let (client, root) = connect::connect(store, purpose)?;
        Ok(Self {
            store: client,
            root,
            url: store.url.trim_end_matches('/').into(),
            folder: connect::folder_of(&store.url),
            traffic: Arc::new(transfer::Traffic::new(upload_rate)),
        })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    fn inside(&self, name: &str) -> Self {
        Self {
            root: self.root.clone().join(name),
            url: format!("{}/{name}", self.url),
            folder: self.folder.as_ref().map(|folder| folder.join(name)),
            ..self.clone()
        }
    }

    pub fn for_table(&self, table: &TableIdentity) -> Self {
        self.inside(&table.namespace).inside(&table.name).inside(&table.uid)
    }

    /// For calls to which "not found" means that the bucket itself is, and may yet be created.
    fn reached<T>(&self, result: object_store::Result<T>) -> Result<T> {
        result.or_code(Code::Unavailable, &self.url)
    }

    fn found<T>(&self, result: object_store::Result<T>) -> Result<Option<T>> {
        match result {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            result => self.reached(result).map(Some),
        }
    }

    fn path(&self, folder: &str, name: &str) -> Path {
        self.root.clone().join(folder).join(name)
    }

    fn manifest_path(&self, id: &CheckpointId) -> Path {
        self.path("checkpoints", &format!("{id}.json"))
    }

    pub fn manifest_url(&self, id: &CheckpointId) -> String {
        format!("{}/checkpoints/{id}.json", self.url)
    }

    async fn list(&self, folder: &str) -> Result<Vec<ObjectMeta>> {
        self.reached(self.store.list(Some(&self.root.clone().join(folder))).try_collect().await)
    }

    async fn folders(&self) -> Result<Vec<String>> {
        let listing = self.reached(self.store.list_with_delimiter(Some(&self.root)).await)?;
        Ok(listing.common_prefixes.iter().filter_map(|path| path.filename().map(String::from)).collect())
    }

    /// The tables of that name which have checkpoints here, each with its newest.
    pub async fn tables_named(
        &self,
        namespace: Option<&str>,
        name: &str,
        uid: Option<&str>,
    ) -> Result<Vec<(TableIdentity, CheckpointId)>> {
        let one_or_all = async |within: &Self, one: Option<&str>| match one {
            Some(one) => Ok(vec![one.to_owned()]),
            None => within.folders().await,
        };
        let mut found = Vec::new();
        for namespace in one_or_all(self, namespace).await? {
            for uid in one_or_all(&self.inside(&namespace).inside(name), uid).await? {
                let table = TableIdentity { namespace: namespace.clone(), name: name.into(), uid };
                let newest = self.for_table(&table).checkpoint_ids().await?.pop();
                found.extend(newest.map(|id| (table, id)));
            }
        }
        Ok(found)
    }

    /// The one table with checkpoints here that `source` can mean.
    pub async fn find_table(&self, source: &RestoreFrom) -> Result<TableIdentity> {
        let (name, url) = (&source.table, &self.url);
        let mut found = self.tables_named(source.namespace.as_deref(), name, source.uid.as_deref()).await?;
        let all = found.iter().map(|(table, _)| table.to_string()).collect::<Vec<_>>().join(", ");
        ensure!(
            found.len() < 2,
            InvalidConfig,
            "{url} has several tables named {name} ({all}); add namespace and uid"
        );
        let none = || Code::NotFound.error(format!("{url} has no checkpoint of a table named {name}"));
        found.pop().map(|(table, _)| table).ok_or_else(none)
    }

    /// The one table with checkpoints at this URL, or up to three folders below it.
    pub async fn sole_table(&self) -> Result<Self> {
        let mut level = vec![self.clone()];
        for _ in 0..4 {
            let (mut tables, mut below) = (Vec::new(), Vec::new());
            for place in level {
                let folders = place.folders().await?;
                if folders.iter().any(|name| name == "checkpoints")
                    && !place.checkpoint_ids().await?.is_empty()
                {
                    tables.push(place);
                } else {
                    below.extend(folders.iter().map(|name| place.inside(name)));
                }
            }
            let all = tables.iter().map(Self::url).collect::<Vec<_>>().join(", ");
            ensure!(tables.len() < 2, InvalidRequest, "{} has several tables; name one of {all}", self.url);
            if let Some(table) = tables.pop() {
                return Ok(table);
            }
            level = below;
        }
        Err(Code::NotFound.error(format!("{} has no checkpoint", self.url)))
    }

    /// Oldest first.
    pub async fn checkpoint_ids(&self) -> Result<Vec<CheckpointId>> {
        let folder = self.root.clone().join("checkpoints");
        let listing = self.reached(self.store.list_with_delimiter(Some(&folder)).await)?;
        let names =
            listing.objects.iter().filter_map(|object| object.location.filename()?.strip_suffix(".json"));
        let mut ids: Vec<CheckpointId> = names.filter_map(|name| name.to_owned().try_into().ok()).collect();
        ids.sort();
        Ok(ids)
    }

    async fn manifest_at(&self, path: &Path, url: &str) -> Result<CheckpointManifest> {
        let bytes = self.found(async { self.store.get(path).await?.bytes().await }.await)?;
        let bytes = bytes.ok_or_else(|| Code::NotFound.error(format!("{url} doesn't exist")))?;
        let manifest = checked_json::decode::<CheckpointManifest>(&bytes, MANIFEST_FORMAT);
        manifest
            .and_then(|manifest| manifest.validate().map(|()| manifest))
            .map_err(|error| error.within(url))
    }

    pub async fn manifest(&self, id: &CheckpointId) -> Result<CheckpointManifest> {
        self.manifest_at(&self.manifest_path(id), &self.manifest_url(id)).await
    }

    /// Those whose manifests can be read, oldest first.
    pub async fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        let read = |id| async move { usable(self.manifest(&id).await.map(|manifest| manifest.checkpoint)) };
        let all = stream::iter(self.checkpoint_ids().await?).map(read).buffered(MANIFESTS_AT_ONCE);
        Ok(all.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    /// Takes what [`checkpoint::select`] does. It never passes over a damaged manifest for `latest`.
    pub async fn find_manifest(&self, wanted: &str) -> Result<CheckpointManifest> {
        let id = match CheckpointId::try_from(wanted.to_owned()) {
            Ok(id) => Some(id),
            Err(_) if wanted == checkpoint::LATEST => self.checkpoint_ids().await?.pop(),
            Err(_) => {
                checkpoint::select(&self.checkpoints().await?, wanted).ok().map(|found| found.id.clone())
            }
        };
        let none = || Code::NotFound.error(format!("{} has no checkpoint {wanted:?}", self.url));
        self.manifest(&id.ok_or_else(none)?).await
    }

    /// Makes the checkpoint exist, once its pieces are seen to be here.
    pub async fn commit(&self, manifest: &CheckpointManifest) -> Result<()> {
        // A delete that timed out long ago may have taken effect since a shard looked.
        let stored = self.list("files").await?;
        let stored: HashSet<_> = stored.iter().filter_map(|it| it.location.filename()).collect();
        for piece in manifest.pieces() {
            ensure!(stored.contains(&*piece.hash), Unavailable, "{} has just gone", self.piece_url(piece));
        }
        let (id, json) = (&manifest.checkpoint.id, checked_json::encode(manifest)?);
        let path = self.manifest_path(id);
        fail_point("put", &path)?;
        let created = self.store.put_opts(&path, json.into(), PutMode::Create.into()).await;
        // A create can take effect and still be reported as a failure, here or before a restart.
        if created.is_err() && self.manifest(id).await.is_ok_and(|stored| stored.shards == manifest.shards) {
            return Ok(());
        }
        self.reached(created).map(drop)
    }

    async fn remove(&self, path: &Path) -> Result<()> {
        fail_point("delete", path)?;
        self.found(self.store.delete(path).await).map(drop)
    }
}

/// Passes over a manifest that was just deleted, or that nothing can be restored from.
fn usable<T>(manifest: Result<T>) -> Result<Option<T>> {
    match manifest {
        Err(error) if error.code == Code::NotFound => Ok(None),
        Err(error) if error.code == Code::Corrupt => {
            tracing::warn!("{error}");
            Ok(None)
        }
        manifest => manifest.map(Some),
    }
}
