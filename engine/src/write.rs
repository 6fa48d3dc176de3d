//! The order in which a write is checked, logged, applied and acknowledged.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use embank_api::request::{Update, Write};
use embank_api::split::part_of;
use embank_api::wire::Message;
use embank_api::wire::tensors::{self, Encoded};
use embank_api::{Code, Result, ensure};

use crate::cut::Purpose;
use crate::journal::{Header, RetryKey, RetryKeys};
use crate::maths::Step;
use crate::shard::{Core, Writer};
use crate::stack::Prepared;

/// A valid write, after all the work on it that needs no lock.
pub struct Ready<'a> {
    prepared: Prepared<'a>,
    /// Made only for a journal, or to tell a retry by.
    entry: Option<(Header, Encoded<'a>)>,
}

impl Ready<'_> {
    fn keyed(&self) -> Option<(RetryKey, u64)> {
        self.entry.as_ref().and_then(|(header, _)| Some((header.retry_key()?, header.request_fingerprint())))
    }
}

impl Core {
    pub fn write(self: &Arc<Self>, write: &Write, retry_key: Option<RetryKey>) -> Result<()> {
        self.validate(write)?;
        let step = match write {
            Write::Update(update) => self.step(update.learning_rate, update.step),
            _ => self.step(None, None),
        }?;
        self.with_ready(write, step, retry_key, |ready| {
            self.in_turn(|Writer { retry_keys, admission, .. }| {
                let keyed = ready.keyed();
                let is_repeat = |(key, fingerprint)| retry_keys.is_repeat(key, fingerprint, Instant::now());
                if keyed.map(is_repeat).transpose()? == Some(true) {
                    return Ok(());
                }
                let (Some(admission), Write::Update(_)) = (admission, write) else {
                    return self.commit_write(retry_keys, ready);
                };
                // Only what is admitted is logged, so a replay needs no counts.
                let absent = self.stack.absent(write.ids())?;
                let refused = admission.refused(&absent);
                if refused.is_empty() {
                    self.commit_write(retry_keys, ready)?;
                } else {
                    let admitted =
                        part_of(write, self.stack.host.shape.dimension, |id| !refused.contains(&id));
                    let admitted = admitted.unwrap_or(Write::Update(Update::default()));
                    self.with_ready(&admitted, step, retry_key, |mut narrowed| {
                        if let Some(((header, _), (_, fingerprint))) = narrowed.entry.as_mut().zip(keyed) {
                            header.narrowed_from = fingerprint;
                        }
                        self.commit_write(retry_keys, narrowed)
                    })?;
                }
                // Last, since a write that fails must leave the counts as they were.
                admission.count(&absent, &refused);
                self.unadmitted_ids.fetch_add(refused.len() as u64, Relaxed);
                Ok(())
            })
        })
    }

    fn validate(&self, write: &Write) -> Result<()> {
        let shape = self.stack.host.shape;
        write.validate(shape.dimension)?;
        self.stack.check_owned(write.ids())?;
        let Write::Import(import) = write else { return Ok(()) };
        let (given, kept) = (import.state_len(), shape.state_len);
        ensure!(
            given == 0 || given == kept,
            InvalidRequest,
            "state has rows of {given} numbers, but the table's optimiser keeps {kept}"
        );
        for (row, state) in import.state.chunks(kept.max(1)).enumerate() {
            if let Some(column) =
                self.config.table.spec.optimizer.kind.impossible_state(shape.dimension, state)
            {
                return Err(Code::InvalidRequest.error(format!("state[{row}][{column}] can't be negative")));
            }
        }
        Ok(())
    }

    pub fn with_ready(
        &self,
        write: &Write,
        step: Step,
        retry_key: Option<RetryKey>,
        then: impl FnOnce(Ready) -> Result<()>,
    ) -> Result<()> {
        let dimension = self.stack.host.shape.dimension;
        let prepared = self.stack.prepare(write, step, true)?;
        let message = match &prepared {
            Prepared::Bulk(bulk, _) => bulk.entry(),
            _ => Message::of_write(write, dimension),
        };
        let entry = (self.is_logged() || retry_key.is_some()).then(|| {
            let body = tensors::encode(&message, dimension);
            (Header::new(write.kind(), &body, retry_key, step), body)
        });
        then(Ready { prepared, entry })
    }

    /// Runs `work` as the only writer, and waits until all that was logged by then is durable. So a
    /// repeat waits too, whose first attempt may not be durable yet.
    pub fn in_turn(self: &Arc<Self>, work: impl FnOnce(&mut Writer) -> Result<()>) -> Result<()> {
        if self.is_logged() && self.is_trim_due() {
            self.begin_cut(Purpose::Trim)?;
        }
        let mut writer = self.writer.lock();
        self.check_writable(&writer)?;
        work(&mut writer)?;
        let end = self.journal.end();
        drop(writer);
        self.or_fault(|| self.journal.sync(end))
    }

    /// Logs and applies a write. The caller has its turn.
    pub fn commit_write(&self, retry_keys: &mut RetryKeys, mut ready: Ready) -> Result<()> {
        self.stack.admit(&mut ready.prepared)?;
        if let Some((header, body)) = ready.entry.as_ref().filter(|_| self.is_logged()) {
            let log = || self.journal.append(*header, body);
            match &ready.prepared {
                Prepared::Bulk(bulk, _) => bulk.attach(&self.folder.journal(), log),
                _ => log(),
            }?;
        }
        if let Some((key, fingerprint)) = ready.keyed() {
            retry_keys.insert(key, fingerprint, Instant::now());
        }
        self.or_fault(|| self.stack.apply(&ready.prepared, &self.folder))
    }
}
