//! What shard 0's node remembers of a table's checkpoints, and which of them retention lets go.

use std::path::Path;

use embank_api::checkpoint::{Checkpoint, CheckpointId, CheckpointState};
use embank_api::{Result, spec};
use embank_engine::durable;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::place::Wanted;

pub const FILE_NAME: &str = "checkpoints.json";
const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Catalog {
    format: u32,
    /// When shard 0's folder was made. Beside another folder, this list says nothing.
    pub folder_made: u64,
    /// Of the shards that hold the local copies.
    #[serde(default)]
    generation: u64,
    /// Oldest first.
    pub entries: Vec<Entry>,
    /// The time in the newest id, so that ids keep rising when the clock steps back.
    pub last_created: Timestamp,
    /// The schedule has no run left to make up to this time.
    pub scheduled_until: Option<Timestamp>,
    /// The epoch of the last checkpoint or restore that somebody asked for.
    pub accepted_epoch: Option<u64>,
    /// No longer listed, and deleted as soon as the bucket answers.
    pub unwanted_remote: Vec<CheckpointId>,
    /// Retention leaves these alone.
    #[serde(skip)]
    pub in_use: Vec<(CheckpointId, Use)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// Being uploaded or waited for. It may still be deleted once it has failed.
    Writing,
    /// Being restored or verified.
    Reading,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub checkpoint: Checkpoint,
    pub retry_key: Option<String>,
    /// The shards are still writing it, even if it has missed its deadline.
    pub is_being_written: bool,
    /// The schedule took it after one shard of several went back, so its shards may be at different steps.
    #[serde(default)]
    pub is_mixed: bool,
    /// A move took it. However many attempts fail, theirs displace no others.
    #[serde(default)]
    pub is_for_move: bool,
}

impl Entry {
    pub fn new(checkpoint: Checkpoint) -> Self {
        Self {
            is_being_written: checkpoint.state == CheckpointState::Pending,
            retry_key: None,
            is_mixed: false,
            is_for_move: false,
            checkpoint,
        }
    }
}

/// Whether the shards hold it, and the bucket is still to get it.
pub fn awaits_upload(checkpoint: &Checkpoint) -> bool {
    checkpoint.local && checkpoint.state != CheckpointState::Complete
}

impl Catalog {
    /// `checkpoints` are those that the bucket has, oldest first.
    pub fn new(folder_made: u64, checkpoints: Vec<Checkpoint>) -> Self {
        let newest = checkpoints.last().map(|checkpoint| checkpoint.created_at);
        Self {
            format: FORMAT,
            folder_made,
            generation: 0,
            entries: checkpoints.into_iter().map(Entry::new).collect(),
            last_created: newest.unwrap_or(Timestamp::UNIX_EPOCH),
            scheduled_until: newest,
            accepted_epoch: newest.map(|_| 0),
            unwanted_remote: Vec::new(),
            in_use: Vec::new(),
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        durable::read_json(path, FORMAT)
    }

    /// The local copies go with the shards that a move replaces.
    pub fn follow_move(&mut self, generation: u64) {
        if std::mem::replace(&mut self.generation, generation) != generation {
            self.checkpoints_mut().for_each(|checkpoint| checkpoint.local = false);
        }
    }

    pub fn checkpoints(&self) -> impl DoubleEndedIterator<Item = &Checkpoint> {
        self.entries.iter().map(|entry| &entry.checkpoint)
    }

    pub fn checkpoints_mut(&mut self) -> impl Iterator<Item = &mut Checkpoint> {
        self.entries.iter_mut().map(|entry| &mut entry.checkpoint)
    }

    pub fn get(&self, id: &CheckpointId) -> Option<&Checkpoint> {
        self.checkpoints().find(|checkpoint| checkpoint.id == *id)
    }

    pub fn oldest_in(&self, state: CheckpointState) -> Option<&Checkpoint> {
        self.checkpoints().find(|checkpoint| checkpoint.state == state)
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Checkpoint> {
        self.checkpoints().filter(|checkpoint| !checkpoint.state.is_final())
    }

    pub fn being_written(&self) -> impl Iterator<Item = &Checkpoint> {
        self.entries.iter().filter(|entry| entry.is_being_written).map(|entry| &entry.checkpoint)
    }

    pub fn is_being_read(&self, id: &CheckpointId) -> bool {
        self.in_use.contains(&(id.clone(), Use::Reading))
    }

    fn is_in_use(&self, id: &CheckpointId) -> bool {
        self.in_use.iter().any(|(used, _)| used == id) || self.being_written().any(|it| it.id == *id)
    }

    /// What the shards' disks should hold.
    pub fn wanted(&self) -> Wanted {
        let ids = |is_wanted: &dyn Fn(&Checkpoint) -> bool| {
            self.checkpoints().filter(|it| is_wanted(it)).map(|it| it.id.clone()).collect()
        };
        Wanted {
            checkpoints: ids(&|it| it.local || self.is_in_use(&it.id)),
            up_to: CheckpointId::at(self.last_created),
            staged: ids(&|it| self.is_being_read(&it.id)),
        }
    }

    pub fn forget(&mut self, id: &CheckpointId) {
        let Some(at) = self.entries.iter().position(|entry| entry.checkpoint.id == *id) else { return };
        let checkpoint = self.entries.remove(at).checkpoint;
        // The manifest of a failed upload may have arrived after all.
        if checkpoint.url.is_some() || checkpoint.state == CheckpointState::Failed {
            self.unwanted_remote.push(checkpoint.id);
        }
    }

    /// Complete and failed checkpoints are counted apart, so that failures never cost a good one.
    pub fn apply_retention(&mut self, policy: &spec::Checkpoints) {
        let (mut complete, mut failed) = (Counts::default(), Counts::default());
        let mut doomed = Vec::new();
        // The schedule mustn't displace the last checkpoint from before a shard went back.
        let is_complete = |entry: &Entry| entry.checkpoint.state == CheckpointState::Complete;
        let last_unmixed = self.entries.iter().rposition(|entry| is_complete(entry) && !entry.is_mixed);
        let spared = last_unmixed.filter(|&at| self.entries[at..].iter().any(|entry| entry.is_mixed));
        // A named one, such as an export takes, may be deleted at any time.
        let newest = self.entries.iter().rposition(|it| is_complete(it) && it.checkpoint.name.is_none());
        for at in (0..self.entries.len()).rev() {
            let is_in_use = spared == Some(at) || self.is_in_use(&self.entries[at].checkpoint.id);
            if self.entries[at].is_for_move && self.entries[at].checkpoint.state.is_final() {
                doomed.extend(
                    (!is_in_use && newest != Some(at)).then(|| self.entries[at].checkpoint.id.clone()),
                );
                continue;
            }
            let checkpoint = &mut self.entries[at].checkpoint;
            let is_only_copy = checkpoint.local && checkpoint.url.is_none();
            let named = checkpoint.name.is_some() && checkpoint.has_copy();
            let (counts, keep_local) = match checkpoint.state {
                _ if named && is_only_copy => continue,
                CheckpointState::Complete => (&mut complete, policy.keep_local.max(is_only_copy.into())),
                // The newest waits for the bucket, even where uploaded ones don't stay.
                CheckpointState::Failed => (&mut failed, policy.keep_local.max(1)),
                CheckpointState::Pending | CheckpointState::Local => continue,
            };
            counts.listed += u32::from(!named);
            counts.local += u32::from(checkpoint.local);
            if is_in_use {
                continue;
            }
            checkpoint.local &= counts.local <= keep_local;
            let is_gone = checkpoint.state == CheckpointState::Complete && !checkpoint.has_copy();
            if is_gone || (!named && !awaits_upload(checkpoint) && counts.listed > policy.keep) {
                doomed.push(checkpoint.id.clone());
            }
        }
        doomed.iter().for_each(|id| self.forget(id));
    }
}

#[derive(Default)]
struct Counts {
    listed: u32,
    local: u32,
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use CheckpointState::{Complete, Failed, Local, Pending};

    fn random_checkpoint(number: i64, has_bucket: bool, chance: &mut StdRng) -> Checkpoint {
        let state = [Pending, Local, Complete, Complete, Failed, Failed][chance.random_range(0..6)];
        let (created_at, name) = (Timestamp::from_second(number).unwrap(), format!("n{number}"));
        Checkpoint {
            local: state != Pending && (state != Failed || (has_bucket && chance.random())),
            url: (has_bucket && state == Complete).then(String::new),
            state,
            ..Checkpoint::pending(created_at, chance.random_bool(0.2).then_some(name), None)
        }
    }

    #[test]
    fn retention_keeps_the_newest_and_the_named_and_bounds_the_rest() {
        for seed in 0..500 {
            let chance = &mut StdRng::seed_from_u64(seed);
            let has_bucket: bool = chance.random();
            let (keep, keep_local) =
                (chance.random_range(1..5), chance.random_range(u32::from(!has_bucket)..4));
            let policy = spec::Checkpoints { keep, keep_local, ..Default::default() };
            let all: Vec<_> = (0..30).map(|number| random_checkpoint(number, has_bucket, chance)).collect();
            let mut catalog = Catalog::new(0, Vec::new());
            for checkpoint in &all {
                catalog.entries.push(Entry::new(checkpoint.clone()));
                catalog.in_use = vec![(all[0].id.clone(), Use::Reading)];
                catalog.apply_retention(&policy);
            }
            assert_eq!(catalog.get(&all[0].id), Some(&all[0]), "seed {seed}");
            catalog.in_use.clear();
            catalog.apply_retention(&policy);

            let is_plain = |it: &&Checkpoint| it.state == Complete && it.name.is_none();
            let kept = if has_bucket { keep } else { keep.min(keep_local) } as usize;
            let newest = all.iter().rev().filter(is_plain).take(kept).map(|it| &it.id);
            assert!(catalog.checkpoints().rev().filter(is_plain).map(|it| &it.id).eq(newest), "seed {seed}");
            for named in all.iter().filter(|it| it.name.is_some() && it.has_copy()) {
                assert!(catalog.get(&named.id).is_some_and(Checkpoint::has_copy), "seed {seed}");
            }
            let waiting = all.iter().rfind(|it| it.state == Failed && it.local);
            assert!(waiting.is_none_or(|it| catalog.get(&it.id) == Some(it)), "seed {seed}");
            let on_disk =
                catalog.checkpoints().filter(|it| it.state.is_final() && it.name.is_none() && it.local);
            assert!(on_disk.count() as u32 <= keep_local + keep_local.max(1), "seed {seed}");
            assert!(catalog.unwanted_remote.iter().all(|id| catalog.get(id).is_none()), "seed {seed}");
        }
    }
}
