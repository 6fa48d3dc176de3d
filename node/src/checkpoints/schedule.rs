//! Takes checkpoints on the table's cron schedule.

use std::sync::Arc;
use std::time::Duration;

use embank_api::spec::Schedule;
use jiff::Timestamp;

use super::{Cause, Coordinator};

/// The wall clock can jump, and a failed run is tried again, so no sleep is longer than this.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

impl Coordinator {
    /// However many runs an outage covered, one is made up.
    pub(super) async fn follow(self: Arc<Self>, schedule: Schedule) {
        loop {
            let done_until = self.catalog.borrow().scheduled_until;
            let Some(due) = done_until.and_then(|time| schedule.next_after(time)) else { return };
            let now = Timestamp::now();
            if now < due {
                tokio::time::sleep(now.duration_until(due).unsigned_abs().min(LONGEST_SLEEP)).await;
                continue;
            }
            let cut = self.cut(Cause::Schedule, None, None).await;
            if let Err(error) = cut.and_then(|_| self.edit(|catalog| catalog.scheduled_until = Some(now))) {
                tracing::warn!(
                    "the checkpoint of {} due at {due} must wait: {error}",
                    self.shards.membership.table.name
                );
                tokio::time::sleep(LONGEST_SLEEP).await;
            }
        }
    }
}
