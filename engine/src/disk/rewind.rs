//! Takes a closed shard's folder back to an earlier state, in one commit and a new epoch.
//!
//! The snapshot becomes a base numbered above every file of the journal. So the commit drops the
//! journal and the idempotency keys with the old base.

use std::path::Path;

use embank_api::Result;
use embank_api::checkpoint::CheckpointId;
use embank_api::status::Knowledge;
use serde::{Deserialize, Serialize};

use super::{Folder, State, durable, snapshot};
use crate::Shard;
use crate::journal::Journal;

/// By creating this file in a shard's folder, its owner gives up the writes since the last cut.
const DISCARD_JOURNAL: &str = "discard-journal";

/// One restore in place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restoration {
    pub checkpoint: CheckpointId,
    /// Tells it from other restores of that checkpoint.
    pub token: String,
}

impl Shard {
    pub fn folder(&self) -> &Folder {
        &self.core.folder
    }
}

impl Folder {
    /// The restore that must end before the shard may serve again.
    pub fn held_for(&self) -> Option<Restoration> {
        self.state().held_for
    }

    /// The restore that the shard is held for, or else went through last.
    pub fn last_restoration(&self) -> Option<Restoration> {
        self.held_for().or(self.state().restored)
    }

    pub fn has_finished(&self, restoration: &Restoration) -> bool {
        let state = self.state();
        state.held_for.is_none() && state.restored.as_ref() == Some(restoration)
    }

    pub fn hold_for(&self, restoration: &Restoration) -> Result<()> {
        self.commit(|state| state.held_for = Some(restoration.clone()))
    }

    /// Makes the staged checkpoint the shard's state.
    pub fn switch(&self, restoration: &Restoration, told: &Knowledge) -> Result<()> {
        let id = &restoration.checkpoint;
        self.rewind(&self.shelf.staged(id), &format!("checkpoint {id}"), |state| {
            state.knowledge.learn(told);
            (state.held_for, state.restored) = (None, Some(restoration.clone()));
        })
    }

    pub(super) fn discard_journal_if_asked(&self) -> Result<()> {
        let request = self.path.join(DISCARD_JOURNAL);
        if !request.exists() {
            return Ok(());
        }
        let State { base, base_is, .. } = self.state();
        tracing::warn!("shard {} discards its journal, and goes back to {base_is}", self.stamp.shard);
        self.rewind(&self.base(base), &base_is, |_| {})?;
        durable::remove(&request)?;
        durable::sync(&self.path)
    }

    fn rewind(&self, to: &Path, base_is: &str, also: impl FnOnce(&mut State)) -> Result<()> {
        let base = self.with_reserve(|| {
            let base = Journal::begin_after(&self.journal(), self.state().base)?;
            durable::remove(&self.base(base))?;
            snapshot::link(to, &self.base(base)).map(|()| base)
        })?;
        self.commit(|state| {
            also(state);
            state.inherits = false;
            (state.base, state.base_is, state.unlogged) = (base, base_is.into(), false);
            state.knowledge.epoch = state.knowledge.epoch.next(base_is.into(), jiff::Timestamp::now());
        })
    }
}
