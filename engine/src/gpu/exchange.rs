//! Moves whole rows between the GPU tier and the host, through pinned memory.

use bytemuck::Zeroable;
use embank_api::Result;
use embank_api::request::Missing;
use embank_api::spec::Policy;

use super::Session;
use super::args::{Args, CLEAN, Counters, Kernel};
use crate::config::Form;
use crate::memory::Dirt;

impl Session<'_> {
    /// Fetches these ids' rows into the staging area, and gives the positions of those with none.
    pub fn stage(&mut self, ids: &[i64], missing: Missing) -> Result<Vec<usize>> {
        let (host, staged, refusal) = (self.host, self.cache.args.staged, &mut self.refusal);
        let width = host.shape.width();
        self.queue.with_pinned(|queue, pinned| {
            let mut uploads = Ok(());
            // Each stretch crosses the bus while the host's threads gather the others.
            let absent = host.read_rows(
                ids,
                missing,
                Form::Stored,
                &mut pinned[..ids.len() * width],
                |first, rows| {
                    uploads = uploads
                        .clone()
                        .and_then(|()| queue.upload(staged + (first * host.shape.bytes()) as u64, rows));
                },
            );
            uploads?;
            absent.or_else(|error| queue.wait().and_then(|()| Err(refusal.insert(error).clone())))
        })
    }

    /// Caches the staged rows of a lookup. Like every way out of a window, it leaves the pinned
    /// buffer free.
    pub fn admit_existing(&mut self, window: &Args, absent: &[usize], may_screen: bool) -> Result<()> {
        // Victims may be dirty, and a lookup never waits for the host to have room for them.
        let may_admit = self.cache.policy == Policy::Full || self.host.has_room();
        if absent.len() == window.window_count as usize || !may_admit {
            return self.queue.wait();
        }
        self.admit(window, absent, CLEAN, may_screen).map(drop)
    }

    /// Caches the staged rows of an update. Those that find no slot go back to the host.
    pub fn keep_updated(&mut self, window: &Args, ids: &[i64], created: usize) -> Result<()> {
        let host = self.host;
        host.store_rows(&[], &[], |_| Dirt::Dirty, created);
        host.wait_for_flusher();
        let admitted = self.admit(window, &[], window.dirty, false)?;
        let from = window.staged + (admitted * host.shape.bytes()) as u64;
        self.send_to_host(from, &ids[admitted..], |_| Dirt::Dirty)
    }

    /// Gives slots to as many staged rows as it can, in order, and says how many that was. With
    /// `may_screen`, a full cache takes an id only the second time, so that a scan leaves it as it was.
    pub fn admit(
        &mut self,
        window: &Args,
        skipped: &[usize],
        new_dirt: u32,
        may_screen: bool,
    ) -> Result<usize> {
        let (capacity, hand) = (self.cache.layout.capacity, self.cache.hand);
        let evicts = hand >= capacity && self.cache.policy != Policy::Full;
        if evicts && self.cache.args.max_heat == 0 {
            // No row has heat yet, so victims would be chosen blindly.
            self.cache.args.max_heat = self.cache.max_heat;
            return self.queue.wait().map(|()| 0);
        }
        let mut wanted = window.window_count as usize - skipped.len();
        if !skipped.is_empty() {
            let mut skipped = skipped.iter().peekable();
            let others =
                (0..window.window_count).filter(|&number| skipped.next_if_eq(&&(number as usize)).is_none());
            self.queue.upload(window.candidates, &Vec::from_iter(others))?;
        }
        let mut candidates = if skipped.is_empty() { 0 } else { window.candidates };
        if may_screen && evicts && self.cache.stats.rows as usize + wanted > capacity {
            self.queue.launch(
                Kernel::Screen,
                wanted,
                &Args { count: wanted as u32, candidates, ..*window },
            )?;
            (wanted, candidates) = (self.take_counters()?.victims as usize, window.screened);
        }
        // The first turn of the clock finds only free slots. Later ones also pass warm rows, and one
        // that evicts nothing has to look everywhere.
        let span = match (hand < capacity, evicts) {
            (true, _) => wanted.min(capacity - hand),
            (false, true) => capacity.min(2 * wanted),
            (false, false) => capacity,
        };
        let sweep = Args {
            first_slot: (hand % capacity) as u32,
            count: span as u32,
            evict: evicts.into(),
            ..*window
        };
        self.queue.launch(Kernel::ChooseVictims, span, &sweep)?;
        self.cache.hand += span;
        let count = wanted.min(self.take_counters()?.victims as usize);

        let chosen =
            Args { slots: window.victims, count: count as u32, evict: 1, new_dirt, candidates, ..*window };
        if evicts {
            self.cache.stats.evictions += self.hand_over(&chosen)?;
        }
        self.queue.launch(Kernel::Admit, chosen.threads(count), &chosen)?;
        self.cache.stats.rows += count as u64;
        Ok(count)
    }

    pub fn take_counters(&self) -> Result<Counters> {
        let mut counters = [Counters::zeroed()];
        self.queue.download(self.cache.args.counters, &mut counters)?;
        self.queue.zero(self.cache.args.counters, size_of::<Counters>())?;
        Ok(counters[0])
    }

    /// Runs the kernel of that name until the outbox has carried all that it wants to send, and
    /// gives the number of rows evicted.
    pub fn hand_over(&mut self, args: &Args) -> Result<u64> {
        let mut all_evicted = 0;
        loop {
            self.queue.launch(Kernel::HandOver, args.count as usize, args)?;
            let Counters { handed, evicted, .. } = self.take_counters()?;
            all_evicted += u64::from(evicted);
            self.cache.stats.rows -= u64::from(evicted);
            let sent = handed.min(args.stage_rows) as usize;
            if sent > 0 {
                let ids = self.queue.download_vec(args.outbox_ids, sent)?;
                let dirt = self.queue.download_vec::<u8>(args.outbox_dirt, sent)?;
                let dirt = |number: usize| {
                    if u32::from(dirt[number]) == args.dirty { Dirt::Dirty } else { Dirt::Marked }
                };
                self.send_to_host(args.outbox, &ids, dirt)?;
            }
            if handed <= args.stage_rows {
                return Ok(all_evicted);
            }
            self.host.wait_for_flusher();
        }
    }

    fn send_to_host(&mut self, from: u64, ids: &[i64], dirt: impl Fn(usize) -> Dirt) -> Result<()> {
        let host = self.host;
        self.queue.with_pinned(|queue, pinned| {
            let rows = &mut pinned[..ids.len() * host.shape.width()];
            if !ids.is_empty() {
                queue.download(from, rows)?;
                host.store_rows(ids, rows, dirt, 0);
            }
            Ok(())
        })
    }

    /// Hands over the marked rows of the next stretch of slots, and tells whether any stretch is left.
    pub fn sweep_some(&mut self) -> Result<bool> {
        let Some(first) = self.cache.unswept else { return Ok(false) };
        let used = self.cache.hand.min(self.cache.layout.capacity);
        let end = used.min(first + self.cache.layout.stage_rows);
        self.hand_over(&Args { first_slot: first as u32, count: (end - first) as u32, ..self.cache.args })?;
        self.cache.unswept = (end < used).then_some(end);
        Ok(end < used)
    }
}
