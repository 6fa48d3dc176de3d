//! Creates the shards that have no data: empty, from `spec.restoreFrom`, or from the table's own
//! newest uploaded checkpoint if their volumes were lost.
//!
//! A loss is known from outside the volume: from a marker file, from the other shards, or from
//! the table's checkpoints in the bucket.

use std::time::Duration;

use embank_api::checkpoint::{CheckpointId, CheckpointManifest, LATEST};
use embank_api::manifest::TableIdentity;
use embank_api::reshard::Sharding;
use embank_api::spec::{RestoreFrom, first_difference};
use embank_api::status::Knowledge;
use embank_api::{Code, Context, Error, Result, ensure};
use embank_client::RemoteShard;
use embank_engine::{Folder, Past, Seed};
use tokio::task::block_in_place;
use tokio::time::timeout;

use crate::bucket::{Bucket, Pin, Purpose};
use crate::effort::Progress;
use crate::place::{Membership, Order, PeerRequest, ask_peer};

pub const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// A bucket that is down mustn't keep a new table from starting.
const BUCKET_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Origins<'a> {
    pub membership: &'a Membership,
    pub sharding: Sharding,
    pub restore_from: Option<&'a RestoreFrom>,
    /// The one in `spec.checkpoints`.
    pub store: Option<&'a Bucket>,
    /// The shards in this process, and the others.
    pub folders: &'a [(u32, Folder)],
    pub peers: &'a [RemoteShard],
}

impl Origins<'_> {
    /// Gives shard 0's pin on `restoreFrom`, which the others may need until the shards have met.
    pub async fn create_missing(&self) -> Result<Vec<Pin>> {
        let is_own = |shard: u32, past: &Past| {
            past.knowledge.births.get(shard as usize).is_none_or(|&birth| birth == past.birth)
        };
        let mut pins = Vec::new();
        for (shard, folder) in self.folders {
            if !folder.past().is_some_and(|past| is_own(*shard, &past)) {
                self.create(*shard, folder, &mut pins).await?;
            }
        }
        Ok(pins)
    }

    /// Of the shards that have data and answer at once.
    async fn pasts(&self) -> Vec<Past> {
        let request = self.request();
        let asked = self.peers.iter().map(|peer| timeout(PEER_TIMEOUT, ask_peer::<Past>(peer, &request)));
        let answers = futures::future::join_all(asked).await.into_iter().flatten().flatten();
        answers.chain(self.folders.iter().filter_map(|(_, folder)| folder.past())).collect()
    }

    fn request(&self) -> PeerRequest {
        PeerRequest { membership: self.membership.clone(), knowledge: None, order: Order::Past }
    }

    async fn create(&self, shard: u32, folder: &Folder, pins: &mut Vec<Pin>) -> Result<()> {
        let (pasts, mut known) = (self.pasts().await, Knowledge::default());
        if let Sharding { generation: 1.., shards, first_birth: Some(birth) } = self.sharding {
            // The move made every shard, so one that is missing was lost.
            known.births = vec![birth; shards as usize];
        }
        pasts.iter().for_each(|past| known.learn(&past.knowledge));
        let told = || format!("shard {shard} has lost its data: its peers know an earlier one in its place");
        if let Some(loss) = folder.loss().or_else(|| (!known.births.is_empty()).then(told)) {
            if let Some(&birth) = known.births.get(shard as usize) {
                block_in_place(|| folder.record_birth(birth))?;
            }
            let first_birth =
                known.births.first().copied().or(folder.recorded_birth().filter(|_| shard == 0));
            let found = self.newest_own(first_birth).await.map_err(|error| error.within(&loss))?;
            let advice = "it has no uploaded checkpoint to come back from, so the table must be created anew";
            let table = found.ok_or_else(|| Code::Corrupt.error(format!("{loss}; {advice}")))?;
            let is_same = first_birth.is_some() || !self.membership.is_standalone();
            return self
                .come_back(shard, folder, &table, is_same, known)
                .await
                .map_err(|error| error.within(loss));
        }

        // With no other shard to ask, only the bucket can tell that the table was here before.
        let may_be_own = !self.membership.is_standalone() || self.restore_from.is_none();
        let earlier = match pasts.first() {
            Some(past) if self.restore_from.is_none() && past.origin.is_some() => {
                self.newest_own(None).await?
            }
            None if may_be_own => self.newest_own_unless_down().await,
            _ => None,
        };
        if let Some(table) = earlier {
            let advice = format!(
                "the bucket has checkpoints of {table}, so this table goes on from them (for an empty one, use another name, uid or URL)"
            );
            let is_same = !self.membership.is_standalone();
            return self
                .come_back(shard, folder, &table, is_same, known)
                .await
                .map_err(|error| error.within(advice));
        }
        let seed = match self.restore_from {
            Some(source) => Some(
                self.seed_from(source, shard, folder, pins)
                    .await
                    .map_err(|error| error.within("spec.restoreFrom"))?,
            ),
            None => None,
        };
        block_in_place(|| folder.create(seed))
    }

    /// The table in the bucket that this one is or, standalone, the last one of its name.
    async fn newest_own(&self, first_birth: Option<u64>) -> Result<Option<TableIdentity>> {
        let Some(store) = self.store else { return Ok(None) };
        let is_known = first_birth.is_some() || !self.membership.is_standalone();
        let TableIdentity { namespace, name, uid } =
            self.membership.in_bucket(first_birth.unwrap_or_default());
        let found = store.tables_named(Some(&namespace), &name, is_known.then_some(&uid)).await?.into_iter();
        let own = found.filter(|(table, _)| is_known || table.uid.parse::<u64>().is_ok());
        Ok(own.max_by_key(|(_, newest)| newest.clone()).map(|(table, _)| table))
    }

    async fn newest_own_unless_down(&self) -> Option<TableIdentity> {
        let found =
            timeout(BUCKET_TIMEOUT, self.newest_own(None)).await.or_code(Code::Unavailable, "the bucket");
        found.flatten().unwrap_or_else(|error| {
            let name = &self.membership.table.name;
            tracing::warn!(
                "table {name} is taken to be new, since its checkpoints can't be looked for: {error}"
            );
            None
        })
    }

    /// Unless `table` is known to be this very one, it may still be running elsewhere. Then this
    /// becomes a table of its own, and never touches the other's checkpoints.
    async fn come_back(
        &self,
        shard: u32,
        folder: &Folder,
        table: &TableIdentity,
        is_same: bool,
        mut known: Knowledge,
    ) -> Result<()> {
        let bucket = self.store.expect("the table was found there").for_table(table);
        let advise = |error: Error| match error.code {
            Code::Corrupt => {
                let manifests = format!("{}/checkpoints/", bucket.url());
                error.code.error(format!(
                    "{error}; to take an older checkpoint, remove the newest from {manifests}"
                ))
            }
            _ => error,
        };
        let manifest = bucket.find_manifest(LATEST).await.map_err(advise)?;
        let (id, had, has) = (&manifest.checkpoint.id, manifest.shards.len(), self.membership.shards);
        let generation = self.sharding.generation;
        if is_same {
            // A checkpoint from before a move has the shards of that time.
            let moved = bucket.last_move().await?.map_or(0, |moved| moved.generation);
            ensure!(moved <= generation, Unavailable, "the table has moved to another number of shards");
            ensure!(
                had == has as usize || generation > 0,
                InvalidConfig,
                "checkpoint {id} has {had} shards, but the table has {has}"
            );
            known.learn(&manifest.knowledge);
        }
        known.epoch = known.epoch.max(manifest.knowledge.epoch.clone());
        let pin = bucket.pin(&manifest).await?;
        let seed = self.download(&bucket, table, &manifest, shard, folder).await;
        Pin::release(pin).await;
        block_in_place(|| folder.recreate(seed.map_err(advise)?, &known, generation))?;
        tracing::warn!("shard {shard} lost its volume, and came back from checkpoint {table}/{id}");
        Ok(())
    }

    async fn seed_from(
        &self,
        source: &RestoreFrom,
        shard: u32,
        folder: &Folder,
        pins: &mut Vec<Pin>,
    ) -> Result<Seed> {
        let store = Bucket::connect(&source.object_store, Purpose::Restore, None)?;
        let (table, manifest) = if shard == 0 {
            let table = store.find_table(source).await?;
            let manifest = store.for_table(&table).find_manifest(&source.checkpoint).await?;
            (table, manifest)
        } else {
            // `latest` may move while shards start, so all of them take what shard 0 took.
            let (table, id) = parse_origin(&self.wait_for_origin().await?)?;
            let advice = "shard 0 was restored from a checkpoint that this shard can't get; if that is gone, create the table anew";
            let manifest = store.for_table(&table).manifest_or_pinned(&id).await;
            (table, manifest.map_err(|error| error.within(advice))?)
        };
        let bucket = store.for_table(&table);
        let pin = bucket.pin(&manifest).await?;
        let seed = self.download(&bucket, &table, &manifest, shard, folder).await;
        if seed.is_ok() && shard == 0 && self.membership.shards > 1 {
            pins.extend(pin);
        } else {
            Pin::release(pin).await;
        }
        seed
    }

    /// Gets those of the checkpoint's shards whose keys overlap this one's.
    async fn download(
        &self,
        bucket: &Bucket,
        table: &TableIdentity,
        manifest: &CheckpointManifest,
        shard: u32,
        folder: &Folder,
    ) -> Result<Seed> {
        if let Some((field, stored, wanted)) = first_difference(&manifest.layout, &self.membership.layout) {
            return Err(Code::InvalidConfig
                .error(format!("the checkpoint has {field} {stored}, but the table has {wanted}")));
        }
        let origin = format!("{table}/{}", manifest.checkpoint.id);
        let doing = format!("restoring shard {shard} of {} from {origin}", self.membership.table.name);
        tracing::info!("{doing}");
        let (progress, stamp, downloads) = (Progress::default(), folder.stamp(), folder.downloads());
        let parts = bucket.download_parts(manifest, &stamp, &downloads, &progress);
        let parts = progress.logged(&doing, parts).await?;
        Ok(Seed { origin, parts })
    }

    async fn wait_for_origin(&self) -> Result<String> {
        let mut first =
            self.folders.iter().find(|(shard, _)| *shard == 0).and_then(|(_, folder)| folder.past());
        for attempt in 0_u64.. {
            if first.is_some() {
                break;
            }
            match ask_peer(&self.peers[0], &self.request()).await {
                Ok(past) => first = Some(past),
                Err(error) if !error.code.is_retryable() => return Err(error),
                Err(error) => {
                    if attempt % 120 == 0 {
                        tracing::info!("waiting for shard 0 to be restored: {error}");
                    }
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
        let refusal =
            || Code::InvalidConfig.error("shard 0 wasn't created from a checkpoint, so this shard can't be");
        first.and_then(|past| past.origin).ok_or_else(refusal)
    }
}

fn parse_origin(origin: &str) -> Result<(TableIdentity, CheckpointId)> {
    match <[String; 4]>::try_from(origin.split('/').map(String::from).collect::<Vec<_>>()) {
        Ok([namespace, name, uid, id]) => Ok((TableIdentity { namespace, name, uid }, id.try_into()?)),
        Err(_) => Err(Code::Corrupt.error(format!("shard 0 names its origin as {origin:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn an_origin_reads_back([namespace, name, uid] in ["[a-z0-9.-]{1,9}"; 3], time in 0..1_i64 << 40) {
            let table = TableIdentity { namespace, name, uid };
            let id = CheckpointId::at(jiff::Timestamp::from_millisecond(time)?);
            for wrong in [table.to_string(), format!("{table}/{id}/"), format!("x/{table}/{id}"), format!("{table}/..")] {
                prop_assert!(parse_origin(&wrong).is_err(), "{}", wrong);
            }
            let read = parse_origin(&format!("{table}/{id}"))?;
            prop_assert!(read == (table, id));
        }
    }
}
