//! The kernels of a lookup and of an update, in order.

use embank_api::Result;
use embank_api::request::Missing;
use embank_api::spec::Policy;

use super::Session;
use super::args::{Args, Counters, GATHER_ROWS, Kernel};
use super::driver::Address;
use super::layout::most_pieces;
use crate::maths::Step;

/// A trainer's lookup is soon followed by the update of the same rows, so those are always cached.
const LOOKUPS_OF_A_TRAINER: u32 = 8;

/// A request whose arrays are in GPU memory.
#[derive(Clone, Copy, Default)]
pub struct Batch {
    pub ids: Address,
    pub id_count: usize,
    /// The offsets, and how many there are.
    pub bags: Option<(Address, usize)>,
    pub mean: bool,
    pub weights: Option<Address>,
    /// A lookup's result, or an update's gradients.
    pub rows: Address,
    /// Whether the host has validated it.
    pub checked: bool,
    /// An update with more misses is declined, since each might be a new row.
    pub most_misses: Option<u64>,
}

#[derive(PartialEq)]
#[must_use]
pub enum Verdict {
    Done,
    /// The batch is too large or invalid, and nothing changed. The host can split it, or say why.
    Declined,
}

impl Session<'_> {
    fn args_for(&self, batch: &Batch) -> Option<Args> {
        let (offsets, bags) = batch.bags.unwrap_or_default();
        let cache = &self.cache;
        let usable =
            batch.id_count <= cache.layout.max_ids && batch.bags.is_none_or(|_| (1..1 << 26).contains(&bags));
        usable.then_some(Args {
            ids: batch.ids,
            count: batch.id_count as u32,
            offsets,
            bags: bags as u32,
            mean: batch.mean.into(),
            id_weights: batch.weights.unwrap_or_default(),
            rows: batch.rows,
            checked: batch.checked.into(),
            ..cache.args
        })
    }

    /// Launches `kernel`, and then `next`, which reports what it found.
    fn locate(&mut self, kernel: Kernel, next: Kernel, next_threads: usize, args: &Args) -> Result<()> {
        let ticket = &mut self.cache.args.ticket;
        *ticket = *ticket % u64::from(u32::MAX) + 1;
        let args = Args { ticket: *ticket, ..*args };
        self.queue.launch(kernel, args.count.max(args.bags) as usize, &args)?;
        self.queue.launch(next, next_threads.max(1), &args)
    }

    /// Gives the distinct ids that `locate` missed, or `None` for an invalid request. It leaves the
    /// counters and the table of leaders empty for the next batch.
    fn collect_misses(&mut self, args: &Args, is_update: bool) -> Result<Option<Vec<i64>>> {
        let report = self.queue.await_report(self.cache.args.ticket as u32)?;
        if is_update || report != 0 {
            self.queue.zero(args.counters, size_of::<Counters>())?;
            self.queue.zero(args.leader_table, 2 * args.count as usize * size_of::<u32>())?;
        }
        let (invalid, misses) = (report >> 31 != 0, report & (u32::MAX >> 1));
        let mut missed = Vec::with_capacity(misses as usize);
        self.queue.with_pinned(|queue, pinned| {
            // A copy into pageable memory would be several times slower.
            let pinned: &mut [i64] = bytemuck::cast_slice_mut(pinned);
            while missed.len() < misses as usize {
                let len = pinned.len().min(misses as usize - missed.len());
                queue.download_now(args.missed_ids + size_of_val(&missed[..]) as u64, &mut pinned[..len])?;
                missed.extend_from_slice(&pinned[..len]);
            }
            Ok(())
        })?;
        Ok((!invalid).then_some(missed))
    }

    fn count(&mut self, args: &Args, missed: &[i64]) {
        self.cache.stats.hits += u64::from(args.count) - missed.len() as u64;
        self.cache.stats.misses += missed.len() as u64;
    }

    pub fn lookup(&mut self, batch: &Batch, missing: Missing) -> Result<Verdict> {
        let Some(args) = self.args_for(batch) else { return Ok(Verdict::Declined) };
        let (kernel, groups) = match batch.bags {
            Some((_, bags)) => (Kernel::Pool, bags),
            None => (Kernel::Gather, batch.id_count.div_ceil(GATHER_ROWS)),
        };
        self.locate(Kernel::Locate, kernel, args.threads(groups), &args)?;
        let Some(missed) = self.collect_misses(&args, false)? else { return Ok(Verdict::Declined) };
        self.count(&args, &missed);
        let cache = &mut *self.cache;
        cache.lookups_since_update = cache.lookups_since_update.saturating_add(1);
        let may_screen =
            cache.policy == Policy::Frequency && cache.lookups_since_update > LOOKUPS_OF_A_TRAINER;
        for (window, ids) in self.windows(&args, &missed) {
            let absent = self.stage(ids, missing)?;
            self.queue.launch(kernel, args.threads(groups), &window)?;
            self.admit_existing(&window, &absent, may_screen)?;
        }
        Ok(Verdict::Done)
    }

    pub fn update(&mut self, batch: &Batch, step: Step) -> Result<Verdict> {
        let Some(args) = self.args_for(batch) else { return Ok(Verdict::Declined) };
        let args = Args { optimizer: step.kind as u32, settings: step.settings, ..args };
        self.cache.lookups_since_update = 0;
        let count = batch.id_count;
        self.locate(Kernel::LocateDistinct, Kernel::ReserveTerms, count, &args)?;
        self.queue.launch(Kernel::PlaceTerms, count, &args)?;
        self.queue.launch(Kernel::SumPieces, args.threads(most_pieces(count)), &args)?;
        // Saving marked rows uses the counters, which must be read and cleared before.
        let most_misses = batch.most_misses.unwrap_or(u64::MAX);
        let looks_first = self.cache.unswept.is_some() || most_misses < count as u64;
        let early = looks_first.then(|| self.collect_misses(&args, true)).transpose()?;
        let early = early.map(|missed| missed.filter(|missed| missed.len() as u64 <= most_misses));
        if matches!(early, Some(Some(_))) && self.cache.unswept.is_some() {
            self.hand_over(&Args { slots: args.refs, ..args })?;
        }
        if !matches!(early, Some(None)) {
            self.queue.launch(Kernel::Step, args.threads(count), &args)?;
            self.queue.launch(Kernel::MarkDirty, count, &args)?;
        }
        let missed = early.map_or_else(|| self.collect_misses(&args, true), Ok)?;
        if let Some(missed) = &missed {
            self.count(&args, missed);
            for (window, ids) in self.windows(&args, missed) {
                let created = self.stage(ids, Missing::Init)?.len();
                self.queue.launch(Kernel::Step, args.threads(count), &window)?;
                self.keep_updated(&window, ids, created)?;
            }
        }
        self.queue.zero(args.term_counts, count * size_of::<u32>())?;
        Ok(if missed.is_some() { Verdict::Done } else { Verdict::Declined })
    }

    fn windows<'m>(
        &self,
        args: &Args,
        missed: &'m [i64],
    ) -> impl Iterator<Item = (Args, &'m [i64])> + use<'m> {
        let (args, rows) = (*args, self.cache.layout.stage_rows);
        let window = move |first: usize, ids: &[i64]| Args {
            window_first: first as u32,
            window_count: ids.len() as u32,
            ..args
        };
        missed.chunks(rows).enumerate().map(move |(number, ids)| (window(number * rows, ids), ids))
    }

    /// Locates ids that are in host memory, and leaves their refs on the GPU.
    fn locate_from_host(&mut self, ids: &[i64]) -> Result<(Args, Vec<i64>)> {
        let inbox = self.cache.inbox;
        let args = Args { ids: inbox.ids, count: ids.len() as u32, max_heat: 0, ..self.cache.args };
        self.queue.upload(inbox.ids, ids)?;
        self.locate(Kernel::Locate, Kernel::Report, 1, &args)?;
        Ok((args, self.collect_misses(&args, false)?.unwrap_or_default()))
    }

    pub fn count_dirty(&mut self) -> Result<u64> {
        let words = self.cache.layout.capacity.div_ceil(16);
        self.queue.launch(Kernel::CountDirty, words, &Args { count: words as u32, ..self.cache.args })?;
        Ok(self.take_counters()?.handed.into())
    }

    pub fn misses_of(&mut self, ids: &[i64]) -> Result<Vec<i64>> {
        Ok(self.locate_from_host(ids)?.1)
    }

    pub fn load(&mut self, ids: &[i64]) -> Result<()> {
        let (args, missed) = self.locate_from_host(ids)?;
        for (window, ids) in self.windows(&args, &missed) {
            let absent = self.stage(ids, Missing::Zeros)?;
            self.admit_existing(&window, &absent, false)?;
        }
        Ok(())
    }

    /// Evicts these distinct ids.
    pub fn release(&mut self, ids: &[i64]) -> Result<()> {
        if self.cache.stats.rows > 0 {
            let (args, _) = self.locate_from_host(ids)?;
            self.hand_over(&Args { slots: args.refs, evict: 1, ..args })?;
        }
        Ok(())
    }
}
