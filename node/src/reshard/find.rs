//! Finds the sharding that is in force: from this node's folders, else its peers, else the bucket.
//! Only a new table takes the manifest's.

use std::time::Duration;

use embank_api::reshard::Sharding;
use embank_api::{Result, ensure};
use embank_engine::Folder;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use super::Member;
use super::steps::Step;
use crate::effort::{RETRY_PAUSE, patiently};
use crate::origin::PEER_TIMEOUT;
use crate::place::Membership;

/// A bucket that is down mustn't keep a node from starting.
const BUCKET_TIMEOUT: Duration = Duration::from_secs(3);

impl Member {
    pub(super) async fn find_sharding(&self) -> Result<Sharding> {
        let stored = block_in_place(|| self.site.stored())?.into_iter().map(|(_, sharding)| sharding);
        let stored = stored.max_by_key(|sharding| sharding.generation);
        let found = match (self.resolve_hold().await?, stored) {
            (Some(committed), _) => self.latest_since(committed).await?,
            (None, Some(stored)) => self.latest_since(stored).await?,
            (None, None) => self.ask_around().await,
        };
        let (has, wanted) = (found.shards, self.config.table.spec.shards);
        if has != wanted && self.store.is_none() {
            let table = self.config.data_dir.join(self.name());
            let place =
                format!("{} holds data with shards {has}, but the table has {wanted}", table.display());
            return Err(self.needs_bucket().within(place));
        }
        self.check_room(has).map(|()| found)
    }

    /// Gives the move that the node was held for when it stopped, if that is committed.
    async fn resolve_hold(&self) -> Result<Option<Sharding>> {
        let Some(held) = self.site.held()? else { return Ok(None) };
        let (bucket, url) = (self.bucket(held.to.first_birth)?, &held.bucket);
        ensure!(
            bucket.url() == url,
            InvalidConfig,
            "a move to {} shards is decided in {url}, so start once more with that bucket",
            held.to.shards
        );
        if patiently(|| bucket.decide(held.to, false)).await? {
            return Ok(Some(held.to));
        }
        block_in_place(|| self.site.release()).map(|()| None)
    }

    /// The volume may be a copy from before a move, or have been away during a later one.
    async fn latest_since(&self, ours: Sharding) -> Result<Sharding> {
        *self.sharding.lock() = Some(ours);
        let heard = match self.survey(ours.shards).await {
            None if !self.config.peers().is_empty() => self.in_bucket(ours.first_birth).await,
            heard => heard,
        };
        match heard {
            Some(heard) if self.supersedes(heard, ours).await? => Ok(heard),
            _ => Ok(ours),
        }
    }

    /// For a node with no shard folder.
    async fn ask_around(&self) -> Sharding {
        let (node, shards) = (self.config.node(), self.config.table.spec.shards);
        let birth = Folder::birth_at(&self.site.shard_folder(node));
        for round in 0_u64.. {
            if let Some(heard) = self.survey(shards).await {
                return heard;
            }
            if let Some(found) = self.in_bucket(birth).await {
                return found;
            }
            // This may be a node that joins a table which is about to grow.
            if node == 0 || self.store.is_none() || birth.is_some() {
                break;
            }
            if round % 120 == 4 {
                tracing::info!("waiting for another node of {} to tell its number of shards", self.name());
            }
            sleep(RETRY_PAUSE / 4).await;
        }
        Sharding::first(shards)
    }

    /// The latest that the other nodes know, of those that answer at once.
    async fn survey(&self, shards: u32) -> Option<Sharding> {
        let count = shards.max(self.config.table.spec.shards).min(self.config.peers().len() as u32);
        let others = (0..count).filter(|&node| node != self.config.node());
        let asked = others.map(|node| timeout(PEER_TIMEOUT, self.ask_peer::<Sharding>(node, Step::Tell)));
        let answers = futures::future::join_all(asked).await.into_iter().flatten().flatten();
        answers.rev().max_by_key(|sharding| sharding.generation)
    }

    async fn in_bucket(&self, first_birth: Option<u64>) -> Option<Sharding> {
        let is_known = first_birth.is_some() || !Membership::of(&self.config.table, 0).is_standalone();
        let bucket = self.bucket(first_birth).ok().filter(|_| is_known)?;
        timeout(BUCKET_TIMEOUT, bucket.sharding()).await.ok()?.ok()?
    }

    /// Following it costs this node its folders, so a peer's word isn't enough.
    async fn supersedes(&self, heard: Sharding, ours: Sharding) -> Result<bool> {
        let is_same_table = ours.first_birth.is_none() || ours.first_birth == heard.first_birth;
        if heard.generation <= ours.generation || !is_same_table {
            return Ok(false);
        }
        self.bucket(heard.first_birth)?.has_committed(heard).await
    }

    /// For a node that took no part in a move: a spare, or one that started with no peer to ask.
    pub(super) async fn catch_up(&self) -> Result<()> {
        let (Some(table), ours) = (self.get(), self.sharding()?) else { return Ok(()) };
        let is_spare = table.shards().local().next().is_none();
        // Nobody tells a spare of a new epoch.
        let is_in_touch = match is_spare {
            true => timeout(PEER_TIMEOUT, table.shards().statuses()).await.is_ok_and(|it| it.is_ok()),
            false => table.shards().have_met(),
        };
        let mut heard = self.heard.lock().take();
        if heard.is_none() && !is_in_touch {
            heard = self.survey(ours.shards).await;
        }
        let Some(heard) = heard else { return Ok(()) };
        if self.supersedes(heard, ours).await? {
            let _turn = self.take_turn().await?;
            if self.sharding()?.generation < heard.generation {
                self.switch(heard).await?;
            }
        }
        Ok(())
    }
}
