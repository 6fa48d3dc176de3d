//! A shard in this process, and how it carries out its table's orders.

mod copies;
mod slot;

use embank_api::checkpoint::StoredFile;
use embank_api::status::Knowledge;
use embank_api::{Code, Result};
use embank_engine::{Folder, ShardConfig};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::bucket::Bucket;
use crate::effort::Progress;
use crate::place::{Membership, Order, PeerRequest, Report, Size, Wanted};
use copies::Copies;
pub use slot::Access;
use slot::Slot;

pub struct LocalShard {
    pub slot: Slot,
    pub copies: Copies,
    /// Held while the staged copy is made, used or removed.
    staging: tokio::sync::Mutex<()>,
}

impl LocalShard {
    /// `bucket` is the one in the spec, above the table's own folder.
    pub fn open(folder: Folder, config: ShardConfig, bucket: Option<Bucket>) -> Result<Self> {
        let copies = Copies::new(folder.stamp(), folder.shelf().clone(), folder.downloads(), bucket);
        Ok(Self { slot: Slot::open(folder, config)?, copies, staging: Default::default() })
    }

    /// Gives all that the shard now knows.
    pub fn learn(&self, membership: &Membership, told: &Knowledge) -> Result<Knowledge> {
        let knowledge = self.slot.learn(told)?;
        if let Some(&first_birth) = knowledge.births.first() {
            self.copies.belong_to(membership, first_birth);
        }
        Ok(knowledge)
    }

    pub async fn obey(&self, request: &PeerRequest) -> Result<Value> {
        let (slot, copies) = (&self.slot, &self.copies);
        let told = request.knowledge.clone().unwrap_or_default();
        let knowledge = block_in_place(|| self.learn(&request.membership, &told))?;
        Ok(match &request.order {
            Order::Status => {
                let status = block_in_place(|| slot.shard().map(|shard| shard.status()))?;
                json!(Report { status, transfers: copies.transfers(), past: slot.past()? })
            }
            Order::Past => json!(slot.past()?),
            Order::Cut(id, epoch) => json!(block_in_place(|| slot.admit(*epoch)?.begin_checkpoint(id))?),
            Order::Finish(id) => {
                block_in_place(|| slot.shard()?.local_checkpoint(id))?;
                // It may be the checkpoint that a move is made from.
                block_in_place(|| if slot.is_frozen() { slot.shard()?.bequeath_keys(id) } else { Ok(()) })?;
                let (shelf, id) = (copies.shelf.clone(), id.clone());
                let sealed = Progress::default().aside(move |tick| shelf.seal(&id, tick)).await?;
                json!(Size { rows: sealed.rows, bytes: StoredFile::total_bytes(&sealed.files) })
            }
            Order::Upload(id) => json!(copies.upload(id).await?),
            Order::Keep(wanted) => json!(block_in_place(|| self.keep(wanted))?),
            Order::Verify { id, local, uploaded } => json!(copies.verify(id, *local, *uploaded).await?),
            Order::Held => json!(slot.with_folder(Folder::held_for)?),
            Order::Stage(restoration) | Order::Hold(restoration) | Order::Switch(restoration) => {
                let (_staging, id) = (self.staging.lock().await, &restoration.checkpoint);
                let is_staged = copies.shelf.staged(id).exists();
                match request.order {
                    _ if slot.with_folder(|folder| folder.has_finished(restoration))? => {}
                    Order::Stage(_) if is_staged => {}
                    Order::Stage(_) => copies.stage(id).await?,
                    // A shard that restarts before it is held drops its copy.
                    _ if !is_staged => {
                        return Err(Code::Unavailable.error(format!("checkpoint {id} must be staged again")));
                    }
                    Order::Hold(_) => block_in_place(|| slot.hold(restoration))?,
                    _ => block_in_place(|| slot.switch(restoration, &knowledge))?,
                }
                json!(slot.past()?.knowledge)
            }
        })
    }

    pub async fn retire(&self) {
        let _staging = self.staging.lock().await;
        block_in_place(|| self.slot.retire());
    }

    fn keep(&self, wanted: &Wanted) -> Result<()> {
        // A shard that is being restored is given the order again afterwards.
        let shard = self.slot.shard()?;
        for id in self.copies.shelf.ids()? {
            if id <= wanted.up_to && !wanted.checkpoints.contains(&id) {
                shard.remove_checkpoint(&id)?;
            }
        }
        match self.staging.try_lock() {
            Ok(_staging) if shard.folder().held_for().is_none() => {
                self.copies.shelf.unstage_all_but(&wanted.staged)
            }
            _ => Ok(()),
        }
    }
}
