//! Moves the whole tier to and from the cache file. Kernels make and check the records, so the bytes
//! can go by cuFile, or else through pinned memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

use embank_api::plan::BLOCK_BYTES;
use embank_api::spec::DirectStorage;
use embank_api::{Code, Context, Error, Result};

use super::args::{Args, CLEAN, Kernel};
use super::cufile::Channel;
use super::{GpuTier, Session};
use crate::host::Host;
use crate::system;

/// Records in a file, one after another.
pub struct Records<'a> {
    pub file: &'a File,
    pub start: u64,
    pub salt: u64,
}

impl GpuTier {
    /// Unless rows have gone some way already, finds out which they would, and fails if that isn't
    /// the one required.
    pub fn choose_transport(&self, host: &Host, file: &File) -> Result<()> {
        self.run(host, None, |session| match session.cache.transport {
            None => session.channel(file, false).map(drop),
            Some(_) => Ok(()),
        })
    }

    /// Which way rows went last, and why.
    pub fn transport(&self) -> String {
        self.inner
            .lock()
            .1
            .transport
            .clone()
            .unwrap_or_else(|| "none so far, since there is no SSD file".into())
    }

    pub fn used_slots(&self) -> u64 {
        self.inner.lock().1.hand.min(self.layout.capacity) as u64
    }

    /// Gives `take` the ids in the slots, a stretch at a time and with no lock held. A slot that was
    /// freed gives its last id.
    pub fn each_cached(&self, host: &Host, mut take: impl FnMut(&[i64]) -> Result<()>) -> Result<()> {
        let (used, step) = (self.used_slots() as usize, self.layout.stage_rows);
        (0..used).step_by(step).try_for_each(|first| {
            take(&self.run(host, None, |session| {
                let from = session.cache.args.slot_ids + (first * size_of::<i64>()) as u64;
                session.queue.download_vec(from, step.min(used - first))
            })?)
        })
    }

    /// Writes a record for each slot, up to `limit`, and gives how many that was. One hold of the
    /// lock covers it all, so no id comes twice.
    pub fn preserve(&self, host: &Host, records: &Records, limit: u64) -> Result<u64> {
        let count = self.used_slots().min(limit);
        self.run(host, None, |session| {
            let mut channel = session.channel(records.file, true)?;
            for (args, offset, bytes) in session.stretches(records, count) {
                session.queue.launch(Kernel::PackRecords, args.count as usize, &args)?;
                if session
                    .directly(&mut channel, |channel, queue| channel.write(queue, offset, bytes))?
                    .is_none()
                {
                    let written = session.queue.with_pinned(|queue, pinned| {
                        let pinned = &mut bytemuck::cast_slice_mut::<_, u8>(pinned)[..bytes];
                        queue
                            .download(args.outbox, pinned)
                            .map(|()| records.file.write_all_at(pinned, offset))
                    })?;
                    written
                        .or_code(Code::Unavailable, "writing the GPU's rows")
                        .map_err(|error| session.refuse(error))?;
                }
            }
            Ok(count)
        })
    }

    /// Takes the sound records into the empty tier, as far as it has room.
    pub fn preload(&self, host: &Host, records: &Records, count: u64) -> Result<()> {
        self.run(host, None, |session| {
            let mut channel = session.channel(records.file, false)?;
            for (args, offset, bytes) in session.stretches(records, count.min(self.layout.capacity as u64)) {
                // What isn't read fails its checksums.
                session.queue.zero(args.outbox, bytes)?;
                if session
                    .directly(&mut channel, |channel, queue| channel.read(queue, offset, bytes))?
                    .is_none()
                {
                    session.queue.with_pinned(|queue, pinned| {
                        let pinned = &mut bytemuck::cast_slice_mut::<_, u8>(pinned)[..bytes];
                        let _ = records.file.read_exact_at(pinned, offset);
                        queue.upload(args.outbox, pinned)
                    })?;
                }
                session.queue.launch(Kernel::UnpackRecords, args.count as usize, &args)?;
                let window_count = session.take_counters()?.victims;
                session.admit(&Args { window_count, ..args }, &[], CLEAN, false)?;
            }
            Ok(())
        })
    }

    /// Takes whole rows that equal the store's, and that it doesn't have.
    pub fn preload_rows(&self, host: &Host, ids: &[i64], numbers: &[f32]) -> Result<()> {
        let rows = self.layout.stage_rows;
        for (ids, numbers) in ids.chunks(rows).zip(numbers.chunks(rows * host.shape.width())) {
            self.run(host, None, |session| {
                let args = Args { window_count: ids.len() as u32, ..session.cache.args };
                session.queue.upload(args.missed_ids, ids)?;
                session.queue.upload(args.staged, numbers)?;
                session.admit(&args, &[], CLEAN, false)
            })?;
        }
        Ok(())
    }
}

impl Session<'_> {
    fn refuse(&mut self, error: Error) -> Error {
        self.refusal.insert(error).clone()
    }

    /// The kernels' argument for each stretch that fills the outbox, and its place and size in the file.
    fn stretches(&self, records: &Records, count: u64) -> impl Iterator<Item = (Args, u64, usize)> + use<> {
        let (args, layout, start, record_salt) =
            (self.cache.args, self.cache.layout, records.start, records.salt);
        // So many records are whole blocks, whatever their size.
        let aligned = BLOCK_BYTES as usize / size_of::<f32>();
        let rows = if layout.stage_rows > aligned {
            layout.stage_rows / aligned * aligned
        } else {
            layout.stage_rows
        };
        (0..count as usize).step_by(rows).map(move |first| {
            let len = rows.min(count as usize - first);
            let args = Args { first_slot: first as u32, count: len as u32, record_salt, ..args };
            (args, start + (first * layout.record_bytes()) as u64, len * layout.record_bytes())
        })
    }

    fn channel(&mut self, file: &File, writable: bool) -> Result<Option<Channel>> {
        if self.cache.direct_storage == DirectStorage::Off {
            return Ok(None);
        }
        let file = system::reopen_direct(file, writable).or_code(Code::Unavailable, "direct IO is refused");
        let (outbox, bytes) = (self.cache.args.outbox, self.cache.layout.outbox_bytes());
        match file.and_then(|file| Channel::open(&self.queue, file, outbox, bytes)) {
            Ok(channel) => {
                let has_driver = std::path::Path::new("/proc/driver/nvidia-fs").exists();
                let doubt = ", which may copy through host memory, since nvidia-fs isn't loaded";
                self.cache.transport = Some(format!("cuFile{}", if has_driver { "" } else { doubt }));
                Ok(Some(channel))
            }
            Err(error) => self.fall_back(error).map(|()| None),
        }
    }

    /// Runs a transfer by cuFile. Gives `None`, and closes the channel, if it must go the other way.
    fn directly<T>(
        &mut self,
        channel: &mut Option<Channel>,
        transfer: impl FnOnce(&Channel, &super::Queue) -> Result<T>,
    ) -> Result<Option<T>> {
        // cuFile knows nothing of our stream, and the pinned buffer may still be in use.
        self.queue.wait()?;
        channel.as_ref().map(|channel| transfer(channel, &self.queue)).transpose().or_else(|error| {
            *channel = None;
            self.fall_back(error).map(|()| None)
        })
    }

    fn fall_back(&mut self, error: Error) -> Result<()> {
        self.cache.transport = Some(format!("pinned copies, since {error}"));
        if self.cache.direct_storage == DirectStorage::Required {
            let required = format!("spec.caches.gpu.directStorage is required, but {error}");
            return Err(self.refuse(Code::InvalidConfig.error(required)));
        }
        Ok(())
    }
}
