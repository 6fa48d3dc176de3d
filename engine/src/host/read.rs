//! Lookups on the CPU.

use std::ops::Range;

use embank_api::request::{Bags, Lookup, Missing};
use embank_api::split::Distinct;
use embank_api::{Code, Result};

use parking_lot::RwLockReadGuard;

use super::{Host, Tiers};
use crate::config::Form;
use crate::maths::{add_scaled, with_simd};

impl Host {
    pub fn lookup(&self, lookup: &Lookup, out: &mut [f32]) -> Result<()> {
        match &lookup.bags {
            None => self.read_rows(&lookup.ids, lookup.missing, Form::Weights, out, |_, _| {}).map(drop),
            Some(bags) => self.pool(&lookup.ids, bags, lookup.missing, out),
        }
    }

    /// Copies each row, and gives the positions of the ids that have none. `ready` sees each stretch
    /// of `out`, with its first position, as soon as that is final.
    pub fn read_rows(
        &self,
        ids: &[i64],
        missing: Missing,
        form: Form,
        out: &mut [f32],
        mut ready: impl FnMut(usize, &[f32]),
    ) -> Result<Vec<usize>> {
        let (mut absent, width) = (Vec::new(), form.width(self.shape));
        let chunks = ids.chunks(self.chunk_rows).zip(out.chunks_mut(self.chunk_rows * width));
        for (first, (ids, out)) in (0..).step_by(self.chunk_rows).zip(chunks) {
            let tiers = self.tiers.read();
            let (missed, unfinished) =
                self.read_cached(&tiers, ids, form, out, |at, rows| ready(first + at, rows));
            let in_chunk = self.read_missed(tiers, ids, missed, form, out)?;
            if let (Missing::Error, Some(&first)) = (missing, in_chunk.first()) {
                return Err(Code::RowNotFound.error(format!("id {} has no row", ids[first])));
            }
            if missing == Missing::Init && !in_chunk.is_empty() {
                let (mut scratch, mut stored) =
                    (vec![0.0; self.shape.dimension], vec![0.0; self.shape.weight_len]);
                with_simd!(|_simd| for &position in &in_chunk {
                    let (id, row) = (ids[position], &mut out[position * width..][..width]);
                    match form {
                        Form::Weights => self.initial.fill_cached(id, row, &mut stored),
                        Form::Stored => {
                            self.initial.fill_stored(id, &mut row[..self.shape.weight_len], &mut scratch)
                        }
                    }
                });
            }
            unfinished
                .into_iter()
                .for_each(|part| ready(first + part.start, &out[part.start * width..part.end * width]));
            absent.extend(in_chunk.into_iter().map(|position| first + position));
        }
        Ok(absent)
    }

    /// Caches one chunk of rows without reading them.
    pub fn load(&self, ids: &[i64]) -> Result<()> {
        let tiers = self.tiers.read();
        let missed: Vec<_> = tiers.memory.expecting(ids).filter(|&id| !tiers.memory.contains(id)).collect();
        let mut fetch = self.begin_fetch(&tiers, Distinct::of(&missed).ids);
        drop(tiers);
        self.finish_fetch(&mut fetch)?;
        self.fill(&fetch);
        Ok(())
    }

    /// Gives the positions that were missed, in order, and the stretches that have some.
    fn read_cached(
        &self,
        tiers: &Tiers,
        ids: &[i64],
        form: Form,
        out: &mut [f32],
        mut ready: impl FnMut(usize, &[f32]),
    ) -> (Vec<usize>, Vec<Range<usize>>) {
        let (_timing, width) = (self.memory_latency.start(), form.width(self.shape));
        let part_rows = self.workers.part_rows(ids.len(), width);
        let parts =
            (0..).step_by(part_rows).zip(ids.chunks(part_rows).zip(out.chunks_mut(part_rows * width)));
        let mut with_misses = Vec::new();
        self.workers.compute.run(
            parts,
            |(first, (ids, out))| {
                let reader = tiers.memory.read(ids);
                reader.copy(form, out);
                (first..first + ids.len(), reader.missed, out)
            },
            |(part, missed, out)| {
                if missed.is_empty() { ready(part.start, out) } else { with_misses.push((part, missed)) }
            },
        );
        with_misses.sort_unstable_by_key(|(part, _)| part.start);
        let missed = Vec::from_iter(
            with_misses.iter().flat_map(|(part, missed)| missed.iter().map(|at| part.start + at)),
        );
        self.count(ids.len(), missed.len());
        (missed, with_misses.into_iter().map(|(part, _)| part).collect())
    }

    /// Leaves zeros for the ids that have no row, and gives their positions.
    fn read_missed(
        &self,
        tiers: RwLockReadGuard<Tiers>,
        ids: &[i64],
        mut missed: Vec<usize>,
        form: Form,
        out: &mut [f32],
    ) -> Result<Vec<usize>> {
        if missed.is_empty() {
            return Ok(missed);
        }
        let distinct = Distinct::of(&missed.iter().map(|&position| ids[position]).collect::<Vec<_>>());
        let mut fetch = self.begin_fetch(&tiers, distinct.ids);
        drop(tiers);
        self.finish_fetch(&mut fetch)?;
        self.fill(&fetch);
        let width = form.width(self.shape);
        let mut fetched = distinct.index_of.into_iter().map(|index| index as usize);
        missed.retain(|&position| {
            let index = fetched.next().expect("one index for each miss");
            let (row, out) = (fetch.row(index), &mut out[position * width..][..width]);
            match form {
                Form::Weights => _ = self.shape.unpack(row, out),
                Form::Stored => out.copy_from_slice(row),
            }
            !fetch.found[index]
        });
        Ok(missed)
    }

    /// A bag is always summed in the order of its ids, so that the result doesn't depend on which
    /// of them were cached.
    fn pool(&self, ids: &[i64], bags: &Bags, missing: Missing, out: &mut [f32]) -> Result<()> {
        let dimension = self.shape.dimension;
        let mut unfinished = Vec::new();
        let mut first = 0;
        while first < bags.offsets.len() {
            let limit = bags.offsets[first] as usize + self.chunk_rows;
            let end = if ids.len() <= limit {
                bags.offsets.len()
            } else {
                bags.offsets.partition_point(|&offset| offset as usize <= limit) - 1
            };
            if end == first {
                // Too long for one hold of the lock.
                unfinished.push(first);
            } else {
                let out = &mut out[first * dimension..end * dimension];
                unfinished.extend(self.pool_cached(ids, bags, first..end, out));
            }
            first = end.max(first + 1);
        }
        self.pool_by_copying(ids, bags, &unfinished, missing, out)?;
        bags.finish(ids.len(), dimension, out);
        Ok(())
    }

    /// Sums the bags whose rows are all in memory straight from there, and gives the others.
    fn pool_cached(&self, ids: &[i64], bags: &Bags, chunk: Range<usize>, out: &mut [f32]) -> Vec<usize> {
        let dimension = self.shape.dimension;
        let positions =
            |of: Range<usize>| bags.offsets[of.start] as usize..bags.range(of.end - 1, ids.len()).end;
        let id_count = positions(chunk.clone()).len();
        let part_bags =
            chunk.len().div_ceil(id_count.div_ceil(self.workers.part_rows(id_count, dimension)).max(1));
        let parts = out.chunks_mut(part_bags * dimension).zip(chunk.step_by(part_bags));
        let (_timing, tiers) = (self.memory_latency.start(), self.tiers.read());
        let unfinished = self.workers.compute.map(parts, |(out, first)| {
            let part = first..first + out.len() / dimension;
            let span = positions(part.clone());
            let reader = tiers.memory.read(&ids[span.clone()]);
            let within = |bag| {
                bags.range(bag, ids.len()).start - span.start..bags.range(bag, ids.len()).end - span.start
            };
            reader.sum(
                part.clone().map(within),
                bags.weights.as_ref().map(|weights| &weights[span.clone()]),
                out,
            );
            let mut missed = reader.missed.into_iter().peekable();
            let mut has_miss =
                |&bag: &usize| std::iter::from_fn(|| missed.next_if(|&at| at < within(bag).end)).count() > 0;
            part.filter(&mut has_miss).collect::<Vec<_>>()
        });
        let unfinished = unfinished.concat();
        // The ids of unfinished bags are counted when they are read again.
        self.count(
            id_count - unfinished.iter().map(|&bag| bags.range(bag, ids.len()).len()).sum::<usize>(),
            0,
        );
        unfinished
    }

    fn pool_by_copying(
        &self,
        ids: &[i64],
        bags: &Bags,
        which: &[usize],
        missing: Missing,
        out: &mut [f32],
    ) -> Result<()> {
        let dimension = self.shape.dimension;
        which.iter().for_each(|bag| out[bag * dimension..][..dimension].fill(0.0));
        let mut terms =
            which.iter().flat_map(|&bag| bags.range(bag, ids.len()).map(move |position| (bag, position)));
        let mut rows = Vec::new();
        loop {
            let chunk: Vec<_> = terms.by_ref().take(self.chunk_rows).collect();
            if chunk.is_empty() {
                return Ok(());
            }
            let chunk_ids: Vec<_> = chunk.iter().map(|&(_, position)| ids[position]).collect();
            rows.resize(chunk.len() * dimension, 0.0);
            self.read_rows(&chunk_ids, missing, Form::Weights, &mut rows, |_, _| {})?;
            with_simd!(
                |simd| for (&(bag, position), row) in chunk.iter().zip(rows.chunks_exact(dimension)) {
                    add_scaled(simd, &mut out[bag * dimension..][..dimension], bags.weight(position), row);
                }
            );
        }
    }
}
