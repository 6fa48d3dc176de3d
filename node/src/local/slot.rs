//! Holds a shard open, or closed for the moment of a restore.

use std::sync::Arc;
use std::time::Duration;

use embank_api::status::Knowledge;
use embank_api::{Code, Error, Result, ensure};
use embank_engine::{Folder, Past, Restoration, Shard, ShardConfig};
use parking_lot::RwLock;

pub struct Slot {
    config: ShardConfig,
    content: RwLock<Content>,
}

#[derive(Clone)]
enum Content {
    Open(Arc<Shard>),
    Held(Arc<Folder>),
    /// On its way from one of those to the other.
    Changing,
    Broken(Error),
}

impl Slot {
    pub fn open(folder: Folder, config: ShardConfig) -> Result<Self> {
        let content = match folder.held_for() {
            Some(_) => Content::Held(Arc::new(folder)),
            None => Content::Open(Arc::new(Shard::open_in(folder, config.clone())?)),
        };
        Ok(Self { config, content: RwLock::new(content) })
    }

    fn refusal(&self, content: &Content) -> Error {
        match content {
            Content::Broken(error) => error.clone(),
            _ => Code::Unavailable.error(format!("shard {} is being restored", self.config.shard)),
        }
    }

    /// A restore waits until the result is dropped.
    pub fn shard(&self) -> Result<Arc<Shard>> {
        match &*self.content.read() {
            Content::Open(shard) => Ok(shard.clone()),
            other => Err(self.refusal(other)),
        }
    }

    /// As [`Self::shard`], for a client that last saw this epoch.
    pub fn admit(&self, seen: Option<u64>) -> Result<Arc<Shard>> {
        self.shard().and_then(|shard| shard.epoch().admit(seen).map(|()| shard))
    }

    pub fn with_folder<T>(&self, read: impl FnOnce(&Folder) -> T) -> Result<T> {
        let content = self.content.read().clone();
        match &content {
            Content::Open(shard) => Ok(read(shard.folder())),
            Content::Held(folder) => Ok(read(folder)),
            other => Err(self.refusal(other)),
        }
    }

    pub fn past(&self) -> Result<Past> {
        Ok(self.with_folder(Folder::past)?.expect("a slot's folder has been created"))
    }

    /// A held shard stores what it was told when it switches.
    pub fn learn(&self, told: &Knowledge) -> Result<Knowledge> {
        let Ok(shard) = self.shard() else {
            let mut knowledge = self.past()?.knowledge;
            knowledge.learn(told);
            return Ok(knowledge);
        };
        let (knowledge, index) = (shard.learn(told)?, self.config.shard);
        if knowledge.returns.get(&index) > shard.folder().past().map(|past| past.made).as_ref() {
            let error = Code::Corrupt.error(format!(
                "shard {index} came back from the bucket on another volume, and this folder lacks the writes since; \
                 put that volume back, or move this folder away to come back from the bucket again"
            ));
            *self.content.write() = Content::Broken(error.clone());
            return Err(error);
        }
        Ok(knowledge)
    }

    pub fn check_sound(&self) -> Result<()> {
        match &*self.content.read() {
            Content::Open(shard) => shard.check_sound(),
            Content::Broken(error) => Err(error.clone()),
            Content::Held(_) | Content::Changing => Ok(()),
        }
    }

    /// One thread at a time, like [`Self::switch`].
    pub fn hold(&self, restoration: &Restoration) -> Result<()> {
        self.with_folder(|folder| folder.hold_for(restoration))??;
        self.change(|content| match content {
            Content::Open(shard) => {
                // Nothing of it is needed again, so it isn't stored first.
                drop(into_sole(shard));
                Ok(Content::Held(Arc::new(Folder::lock(&self.config)?)))
            }
            other => Ok(other),
        })
    }

    pub fn switch(&self, restoration: &Restoration, known: &Knowledge) -> Result<()> {
        self.with_folder(|folder| {
            let is_held = folder.held_for().as_ref() == Some(restoration);
            ensure!(is_held, Unavailable, "shard {} isn't held for this restore", self.config.shard);
            folder.switch(restoration, known)
        })??;
        self.change(|content| match content {
            Content::Held(folder) => {
                Ok(Content::Open(Arc::new(Shard::open_in(into_sole(folder), self.config.clone())?)))
            }
            other => Ok(other),
        })
    }

    /// After a failure, only opening the table again goes on from what the folder records.
    fn change(&self, change: impl FnOnce(Content) -> Result<Content>) -> Result<()> {
        let before = std::mem::replace(&mut *self.content.write(), Content::Changing);
        let after = change(before).unwrap_or_else(|error| {
            let shard = self.config.shard;
            Content::Broken(Code::Unavailable.error(format!("shard {shard} must be opened again: {error}")))
        });
        *self.content.write() = after;
        self.check_sound()
    }
}

/// Waits for the calls in flight. None holds its reference across an `await`.
fn into_sole<T>(mut shared: Arc<T>) -> T {
    loop {
        match Arc::try_unwrap(shared) {
            Ok(sole) => return sole,
            Err(still_shared) => shared = still_shared,
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
