//! Splits a valid request into one part for each shard, and merges the answers. Clients and
//! forwarding nodes split alike, so a retry gives each shard the same part by either road.

use std::borrow::Cow;

use crate::key::Key;
use crate::pages;
use crate::request::{Bags, Import, Lookup, Pooling, Update, Write};

/// One shard's part of a request.
pub struct Part<R> {
    pub shard: u32,
    pub request: R,
    /// For each row of the part (an id, or a bag), its row in the whole request.
    rows: Vec<u32>,
}

#[derive(Clone, Default)]
struct Share {
    ids: Vec<i64>,
    rows: Vec<u32>,
    offsets: Vec<i64>,
    weights: Vec<f32>,
}

impl Share {
    fn take_bags(&mut self, weighted: bool) -> Bags<'static> {
        let weights = weighted.then(|| std::mem::take(&mut self.weights).into());
        Bags { offsets: std::mem::take(&mut self.offsets).into(), pooling: Pooling::Sum, weights }
    }

    fn pick(&self, rows: &[f32], dimension: usize) -> Cow<'static, [f32]> {
        let mut picked = pages::room(self.rows.len() * dimension);
        for &row in &self.rows {
            picked.extend_from_slice(&rows[row as usize * dimension..][..dimension]);
        }
        picked.into()
    }
}

/// Deals the ids out to their owners, and drops those with none. A share has only the bags that hold some of its ids.
fn deal(
    ids: &[i64],
    bags: Option<&Bags>,
    shards: u32,
    owner: impl Fn(i64) -> Option<u32>,
    weight: impl Fn(&Bags, usize, usize) -> f32,
) -> Vec<Share> {
    let mut shares = vec![Share::default(); shards as usize];
    let expected = ids.len() / shards as usize;
    for share in &mut shares {
        share.ids.reserve(expected + expected / 8);
        share.rows.reserve(bags.map_or(share.ids.capacity(), |bags| bags.offsets.len().min(expected)));
    }
    let Some(bags) = bags else {
        for (position, &id) in ids.iter().enumerate() {
            let Some(share) = owner(id).map(|owner| &mut shares[owner as usize]) else { continue };
            share.ids.push(id);
            share.rows.push(position as u32);
        }
        return shares;
    };
    for (bag, range) in bags.ranges(ids.len()).enumerate() {
        for position in range.clone() {
            let Some(share) = owner(ids[position]).map(|owner| &mut shares[owner as usize]) else { continue };
            if share.rows.last() != Some(&(bag as u32)) {
                share.rows.push(bag as u32);
                share.offsets.push(share.ids.len() as i64);
            }
            share.ids.push(ids[position]);
            share.weights.push(weight(bags, position, range.len()));
        }
    }
    shares
}

fn by_key(shards: u32) -> impl Fn(i64) -> Option<u32> {
    move |id| Some(Key::of(id).shard(shards))
}

fn parts<R>(shares: Vec<Share>, request: impl Fn(&mut Share) -> R) -> Vec<Part<R>> {
    let needed = (0..).zip(shares).filter(|(_, share)| !share.ids.is_empty());
    needed.map(|(shard, mut share)| Part { shard, request: request(&mut share), rows: share.rows }).collect()
}

pub fn split_lookup(lookup: &Lookup, shards: u32) -> Vec<Part<Lookup<'static>>> {
    let bags = lookup.bags.as_ref();
    parts(
        deal(&lookup.ids, bags, shards, by_key(shards), |bags, position, _| bags.weight(position)),
        |share| Lookup {
            bags: bags.map(|bags| share.take_bags(bags.weights.is_some())),
            ids: std::mem::take(&mut share.ids).into(),
            missing: lookup.missing,
        },
    )
}

/// Combines each part's answer into `out`, the answer to `lookup`.
pub fn merge_lookup<'a>(
    lookup: &Lookup,
    answers: impl Iterator<Item = (&'a Part<Lookup<'static>>, &'a [f32])>,
    dimension: usize,
    out: &mut [f32],
) {
    if lookup.bags.is_some() {
        out.fill(0.0);
    }
    for (part, values) in answers {
        for (&row, values) in part.rows.iter().zip(values.chunks_exact(dimension)) {
            let target = &mut out[row as usize * dimension..][..dimension];
            match lookup.bags {
                Some(_) => target.iter_mut().zip(values).for_each(|(sum, value)| *sum += value),
                None => target.copy_from_slice(values),
            }
        }
    }
    if let Some(bags) = &lookup.bags {
        bags.finish(lookup.ids.len(), dimension, out);
    }
}

pub fn split_write(write: &Write, shards: u32, dimension: usize) -> Vec<Part<Write<'static>>> {
    deal_write(write, shards, dimension, by_key(shards))
}

/// What a write does to the ids that are kept, unless there are none.
pub fn part_of(write: &Write, dimension: usize, keep: impl Fn(i64) -> bool) -> Option<Write<'static>> {
    deal_write(write, 1, dimension, |id| keep(id).then_some(0)).pop().map(|part| part.request)
}

fn deal_write(
    write: &Write,
    shards: u32,
    dimension: usize,
    owner: impl Fn(i64) -> Option<u32>,
) -> Vec<Part<Write<'static>>> {
    let bags = if let Write::Update(update) = write { update.bags.as_ref() } else { None };
    // A part doesn't know the whole bag's length, so a mean travels as weights.
    let shares = deal(write.ids(), bags, shards, owner, |bags, position, len| bags.share(position, len));
    parts(shares, |share| {
        let ids = std::mem::take(&mut share.ids).into();
        match write {
            Write::Put { values, .. } => Write::Put { ids, values: share.pick(values, dimension) },
            Write::Delete { .. } => Write::Delete { ids },
            Write::Import(import) => Write::Import(Import {
                ids,
                values: share.pick(&import.values, dimension),
                state: share.pick(&import.state, import.state_len()),
            }),
            Write::Update(update) => Write::Update(Update {
                ids,
                gradients: share.pick(&update.gradients, dimension),
                bags: bags
                    .map(|bags| share.take_bags(bags.weights.is_some() || bags.pooling == Pooling::Mean)),
                learning_rate: update.learning_rate,
                step: update.step,
            }),
        }
    })
}

/// The distinct ids of a batch, in order of first appearance.
pub struct Distinct {
    pub ids: Vec<i64>,
    /// For each position of the batch, the index of its id in `ids`.
    pub index_of: Vec<u32>,
}

impl Distinct {
    pub fn of(batch: &[i64]) -> Self {
        // Keyed afresh each time, so that no fixed set of ids collides.
        let salt = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0) as i64;
        let mask = (batch.len() * 4).next_power_of_two() - 1;
        let mut table = vec![u32::MAX; mask + 1];
        let mut ids = Vec::with_capacity(batch.len());
        let index = |&id: &i64| {
            let mut at = Key::of(id ^ salt).0 as usize & mask;
            loop {
                match table[at] {
                    u32::MAX => {
                        table[at] = ids.len() as u32;
                        ids.push(id);
                        return table[at];
                    }
                    index if ids[index as usize] == id => return index,
                    _ => at = (at + 1) & mask,
                }
            }
        };
        let index_of = batch.iter().map(index).collect();
        Self { ids, index_of }
    }
}
