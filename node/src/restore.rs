//! Creates shards from `spec.restoreFrom`.

use std::time::Duration;

use embank_api::checkpoint::{self, CheckpointManifest};
use embank_api::key::shard_range;
use embank_api::manifest::TableIdentity;
use embank_api::spec::{RestoreFrom, first_difference};
use embank_api::{Code, Result};
use embank_engine::{Folder, Seed};
use tokio::task::block_in_place;

use crate::TableConfig;
use crate::bucket::{Bucket, Purpose};
use crate::place::{Membership, Order, PeerRequest, Place};

/// Creates shard `index`, empty unless the spec names a source. `first` is shard 0, for the others.
pub async fn create_shard(
    config: &TableConfig,
    membership: &Membership,
    folder: &Folder,
    index: u32,
    first: Option<&Place>,
) -> Result<()> {
    let seed = match &config.table.spec.restore_from {
        Some(source) => Some(
            download(source, membership, folder, index, first)
                .await
                .map_err(|error| error.within("spec.restoreFrom"))?,
        ),
        None => None,
    };
    block_in_place(|| folder.create(seed))
}

async fn download(
    source: &RestoreFrom,
    membership: &Membership,
    folder: &Folder,
    index: u32,
    first: Option<&Place>,
) -> Result<Seed> {
    let store = Bucket::connect(&source.object_store, Purpose::Restore)?;
    // `latest` may move while shards start, so all of them take what shard 0 took.
    let (table, wanted) = match first {
        Some(first) => parse_origin(&wait_for_origin(first, membership).await?)?,
        None => (store.find_table(source).await?, source.checkpoint.clone()),
    };
    let bucket = store.for_table(&table);
    let advice = "shard 0 was restored from a checkpoint that this shard can't get; if that is gone, create the table anew";
    let place = if first.is_some() { format!("{advice}: {table}") } else { table.to_string() };
    let manifest = find_manifest(&bucket, &wanted).await.map_err(|error| error.within(place))?;
    if let Some((field, stored, wanted)) = first_difference(&manifest.layout, &membership.layout) {
        return Err(Code::InvalidConfig
            .error(format!("the checkpoint has {field} {stored}, but the table has {wanted}")));
    }

    let origin = format!("{table}/{}", manifest.checkpoint.id);
    tracing::info!("restoring shard {index} of {} from {origin}", membership.table.name);
    let (keys, source_shards) = (shard_range(index, membership.shards), manifest.shards.len() as u32);
    let mut parts = Vec::new();
    for shard in keys.start().shard(source_shards)..=keys.end().shard(source_shards) {
        let part = folder.downloads().join(shard.to_string());
        bucket.download(&manifest.shards[shard as usize], &part).await?;
        parts.push(part);
    }
    Ok(Seed { origin, parts })
}

async fn find_manifest(bucket: &Bucket, wanted: &str) -> Result<CheckpointManifest> {
    for id in bucket.checkpoint_ids().await?.into_iter().rev() {
        let is_another_id =
            wanted != id.as_str() && checkpoint::CheckpointId::try_from(wanted.to_owned()).is_ok();
        if !is_another_id {
            let manifest = bucket.manifest(&id).await?;
            if checkpoint::select([&manifest.checkpoint], wanted).is_ok() {
                return Ok(manifest);
            }
        }
    }
    Err(Code::NotFound.error(format!("the bucket has no checkpoint {wanted:?}")))
}

async fn wait_for_origin(first: &Place, membership: &Membership) -> Result<String> {
    let request = PeerRequest { membership: membership.clone(), knowledge: None, order: Order::Origin };
    for attempt in 0_u64.. {
        match first.ask::<Option<String>>(&request).await {
            Ok(Some(origin)) => return Ok(origin),
            Ok(None) => break,
            Err(error) if !error.code.is_retryable() => return Err(error),
            Err(error) if attempt % 120 == 0 => tracing::info!("waiting for shard 0 to be restored: {error}"),
            Err(_) => {}
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    Err(Code::InvalidConfig.error("shard 0 wasn't created from a checkpoint, so this shard can't be"))
}

fn parse_origin(origin: &str) -> Result<(TableIdentity, String)> {
    match <[String; 4]>::try_from(origin.split('/').map(String::from).collect::<Vec<_>>()) {
        Ok([namespace, name, uid, id]) => Ok((TableIdentity { namespace, name, uid }, id)),
        Err(_) => Err(Code::Corrupt.error(format!("shard 0 names its origin as {origin:?}"))),
    }
}
