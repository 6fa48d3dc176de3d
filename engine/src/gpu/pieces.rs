//! Runs requests that are in host memory, by copying them to the GPU in pieces that fit there.

use std::ops::Range;

use embank_api::request::{Bags, Lookup, Pooling, Update};
use embank_api::{Result, ensure};

use super::{Batch, GpuTier, Session, Verdict};
use crate::host::Host;
use crate::maths::Step;

impl Session<'_> {
    /// `offsets` count from the start of `positions`.
    fn upload_batch(
        &self,
        ids: &[i64],
        positions: Range<usize>,
        bags: Option<(&Bags, &[i64])>,
    ) -> Result<Batch> {
        let inbox = self.cache.inbox;
        self.queue.upload(inbox.ids, &ids[positions.clone()])?;
        let mut batch = Batch {
            ids: inbox.ids,
            id_count: positions.len(),
            rows: inbox.rows,
            checked: true,
            ..Batch::default()
        };
        if let Some((bags, offsets)) = bags {
            self.queue.upload(inbox.offsets, offsets)?;
            batch.bags = Some((inbox.offsets, offsets.len()));
            if let Some(weights) = &bags.weights {
                self.queue.upload(inbox.weights, &weights[positions])?;
                batch.weights = Some(inbox.weights);
            }
        }
        Ok(batch)
    }

    pub fn update_from_host(&mut self, update: &Update, step: Step) -> Result<()> {
        if update.ids.is_empty() {
            return Ok(());
        }
        let bags = update.bags.as_ref();
        let mut batch =
            self.upload_batch(&update.ids, 0..update.ids.len(), bags.map(|bags| (bags, &bags.offsets[..])))?;
        batch.mean = bags.is_some_and(|bags| bags.pooling == Pooling::Mean);
        self.queue.upload(batch.rows, &update.gradients)?;
        expect_done(self.update(&batch, step)?)
    }
}

fn expect_done(verdict: Verdict) -> Result<()> {
    ensure!(verdict == Verdict::Done, Internal, "the GPU declined a request that the host had checked");
    Ok(())
}

pub fn lookup(tier: &GpuTier, host: &Host, lookup: &Lookup, out: &mut [f32]) -> Result<()> {
    let (layout, ids) = (tier.layout, &lookup.ids[..]);
    let dimension = layout.shape.dimension;
    let run = |positions, bags: Option<(&Bags, &[i64])>, out: &mut [f32]| {
        tier.run(host, None, |session| {
            let batch = session.upload_batch(ids, positions, bags)?;
            expect_done(session.lookup(&batch, lookup.missing)?)?;
            session.queue.download(batch.rows, out)
        })
    };
    let mut outs = (0..).step_by(layout.stage_rows).zip(out.chunks_mut(layout.stage_rows * dimension));
    let Some(bags) = &lookup.bags else {
        return outs.try_for_each(|(first, out)| run(first..first + out.len() / dimension, None, out));
    };

    let mut partial = Vec::new();
    for (first_bag, out) in outs {
        let offsets = &bags.offsets[first_bag..first_bag + out.len() / dimension];
        let positions = offsets[0] as usize..bags.range(first_bag + offsets.len() - 1, ids.len()).end;
        out.fill(0.0);
        for start in positions.clone().step_by(layout.max_ids) {
            // A piece has the bags that reach into its ids. The first may have begun in the one before.
            let end = positions.end.min(start + layout.max_ids);
            let reaching = offsets.partition_point(|&at| at as usize <= start) - 1
                ..offsets.partition_point(|&at| (at as usize) < end);
            let local: Vec<_> =
                offsets[reaching.clone()].iter().map(|&at| (at - start as i64).max(0)).collect();
            let sums = &mut out[reaching.start * dimension..reaching.end * dimension];
            partial.clear();
            partial.extend_from_slice(&sums[..dimension]);
            run(start..end, Some((bags, &local)), sums)?;
            sums.iter_mut().zip(&partial).for_each(|(sum, before)| *sum += before);
        }
    }
    bags.finish(ids.len(), dimension, out);
    Ok(())
}
