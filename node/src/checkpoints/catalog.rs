//! What shard 0's node remembers of a table's checkpoints, and which of them retention lets go.

use embank_api::checkpoint::{Checkpoint, CheckpointId, CheckpointState};
use embank_api::spec;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Catalog {
    format: u32,
    /// Oldest first.
    pub entries: Vec<Entry>,
    /// The time in the newest id, so that ids keep rising when the clock steps back.
    pub last_created: Timestamp,
    /// The schedule has no run left to make up to this time.
    pub scheduled_until: Option<Timestamp>,
    /// Copies that are no longer listed, and go as soon as their shards or the bucket answer.
    pub unwanted_local: Vec<CheckpointId>,
    pub unwanted_remote: Vec<CheckpointId>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub checkpoint: Checkpoint,
    pub retry_key: Option<String>,
}

impl Default for Catalog {
    fn default() -> Self {
        Self {
            format: FORMAT,
            entries: Vec::new(),
            last_created: Timestamp::UNIX_EPOCH,
            scheduled_until: None,
            unwanted_local: Vec::new(),
            unwanted_remote: Vec::new(),
        }
    }
}

impl Catalog {
    pub fn checkpoints(&self) -> impl Iterator<Item = &Checkpoint> {
        self.entries.iter().map(|entry| &entry.checkpoint)
    }

    pub fn get(&self, id: &CheckpointId) -> Option<&Checkpoint> {
        self.checkpoints().find(|checkpoint| checkpoint.id == *id)
    }

    pub fn replace(&mut self, checkpoint: &Checkpoint) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.checkpoint.id == checkpoint.id) {
            entry.checkpoint = checkpoint.clone();
        }
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Checkpoint> {
        self.checkpoints().filter(|checkpoint| !checkpoint.state.is_final())
    }

    pub fn forget(&mut self, id: &CheckpointId) {
        let Some(at) = self.entries.iter().position(|entry| entry.checkpoint.id == *id) else { return };
        let checkpoint = self.entries.remove(at).checkpoint;
        if checkpoint.local || checkpoint.state == CheckpointState::Pending {
            self.unwanted_local.push(checkpoint.id.clone());
        }
        // The manifest of a failed upload may have arrived after all.
        if checkpoint.url.is_some() || checkpoint.state == CheckpointState::Failed {
            self.unwanted_remote.push(checkpoint.id);
        }
    }

    /// Complete and failed checkpoints are counted apart, so that failures never cost a good one.
    pub fn apply_retention(&mut self, policy: &spec::Checkpoints) {
        let (mut complete, mut failed) = (Counts::default(), Counts::default());
        let mut doomed = Vec::new();
        for Entry { checkpoint, .. } in self.entries.iter_mut().rev() {
            let (counts, named) = match checkpoint.state {
                CheckpointState::Complete => (&mut complete, checkpoint.name.is_some()),
                CheckpointState::Failed => (&mut failed, false),
                CheckpointState::Pending | CheckpointState::Local => continue,
            };
            let is_only_copy = checkpoint.url.is_none() && checkpoint.state == CheckpointState::Complete;
            if named && is_only_copy {
                continue;
            }
            counts.listed += u32::from(!named);
            counts.local += u32::from(checkpoint.local);
            let drop_local = checkpoint.local && counts.local > policy.keep_local;
            if (!named && counts.listed > policy.keep) || (drop_local && is_only_copy) {
                doomed.push(checkpoint.id.clone());
            } else if drop_local {
                checkpoint.local = false;
                self.unwanted_local.push(checkpoint.id.clone());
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
