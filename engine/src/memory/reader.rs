//! The loops that copy and pool cached rows.
//!
//! They wait on memory, and mostly on address translation. How many rows the CPU waits for at once
//! depends on how many turns of the loop fit in its window, so each turn is as few instructions as
//! it can be: slots are found beforehand, and common dimensions get loops of their own.

use std::ops::Range;

use embank_api::spec::Dtype;
use pulp::Simd;

use crate::config::{Form, Shape};
use crate::maths::{add_scaled, unpack, with_simd};
use crate::slab::prefetch_row;

/// How many ids ahead a row is prefetched.
pub const LEAD: usize = 16;

/// Evaluates `fixed` with the dimension as the constant `D` if it is a common one.
macro_rules! by_dimension {
    ($dimension:expr, const $d:ident => $fixed:expr, _ => $other:expr) => {
        by_dimension!($dimension, $d, $fixed, $other, 4 8 16 32 48 64 96 128)
    };
    ($dimension:expr, $d:ident, $fixed:expr, $other:expr, $($common:literal)+) => {
        match $dimension {
            $($common => {
                const $d: usize = $common;
                $fixed
            })+
            _ => $other,
        }
    };
}

/// The cached rows of a batch of ids.
pub struct Reader<'a> {
    pub(super) weights: &'a [f32],
    pub(super) state: &'a [f32],
    pub(super) shape: Shape,
    /// The slot of each id, then [`LEAD`] more. An id that was missed has slot 0, to spare the loops
    /// a branch, so what they give for it is meaningless.
    pub(super) slots: Vec<u32>,
    /// The positions of the ids that aren't cached, in order.
    pub missed: Vec<usize>,
}

impl Reader<'_> {
    /// Each slot in `positions`, after prefetching the row that comes [`LEAD`] later.
    #[inline(always)]
    fn slots(&self, positions: Range<usize>, dimension: usize) -> impl Iterator<Item = usize> {
        let (weights, ahead) =
            (self.weights.as_ptr(), &self.slots[positions.start + LEAD..positions.end + LEAD]);
        self.slots[positions].iter().zip(ahead).map(
            #[inline(always)]
            move |(&slot, &ahead)| {
                prefetch_row(weights.wrapping_add(ahead as usize * dimension), dimension);
                slot as usize
            },
        )
    }

    /// Copies each row.
    pub fn copy(&self, form: Form, out: &mut [f32]) {
        let (dimension, width) = (self.shape.weight_len, form.width(self.shape));
        let all = 0..out.len() / width;
        if form == Form::Weights && self.shape.dtype != Dtype::Float32 {
            let rows = self.slots(all, dimension).zip(out.chunks_exact_mut(width));
            return with_simd!(|_simd| for (slot, out) in rows {
                unpack(self.shape.dtype, &self.weights[slot * dimension..][..dimension], out);
            });
        }
        with_simd!(|_simd| by_dimension!(dimension,
            const D => {
                let rows = self.weights.as_chunks::<D>().0;
                for (slot, out) in self.slots(all.clone(), D).zip(out.chunks_exact_mut(width)) {
                    out[..D].copy_from_slice(&rows[slot]);
                }
            },
            _ => for (slot, out) in self.slots(all.clone(), dimension).zip(out.chunks_exact_mut(width)) {
                out[..dimension].copy_from_slice(&self.weights[slot * dimension..][..dimension]);
            }
        ));
        let state_len = width - dimension;
        if state_len > 0 {
            for (&slot, out) in self.slots.iter().zip(out.chunks_exact_mut(width)) {
                out[dimension..].copy_from_slice(&self.state[slot as usize * state_len..][..state_len]);
            }
        }
    }

    /// Sums each bag of positions, in order, into a row of `out`. `factors` has one for each id.
    pub fn sum(&self, bags: impl Iterator<Item = Range<usize>>, factors: Option<&[f32]>, out: &mut [f32]) {
        let Shape { dimension, dtype, weight_len, .. } = self.shape;
        let bags = bags.zip(out.chunks_exact_mut(dimension));
        if dtype != Dtype::Float32 {
            let mut row = vec![0.0; dimension];
            return with_simd!(|simd| for (bag, out) in bags {
                out.fill(0.0);
                for (slot, position) in self.slots(bag.clone(), weight_len).zip(bag) {
                    unpack(dtype, &self.weights[slot * weight_len..][..weight_len], &mut row);
                    add_scaled(simd, out, factors.map_or(1.0, |factors| factors[position]), &row);
                }
            });
        }
        with_simd!(|simd| by_dimension!(dimension,
            const D => for (bag, out) in bags {
                out.copy_from_slice(&self.sum_in_registers::<D>(simd, bag, factors));
            },
            _ => for (bag, out) in bags {
                out.fill(0.0);
                for (slot, position) in self.slots(bag.clone(), out.len()).zip(bag) {
                    let row = &self.weights[slot * out.len()..][..out.len()];
                    add_scaled(simd, out, factors.map_or(1.0, |factors| factors[position]), row);
                }
            }
        ));
    }

    #[inline(always)]
    fn sum_in_registers<const D: usize>(
        &self,
        simd: impl Simd,
        bag: Range<usize>,
        factors: Option<&[f32]>,
    ) -> [f32; D] {
        let (rows, slots) = (self.weights.as_chunks::<D>().0, self.slots(bag.clone(), D));
        let mut sum = [0.0; D];
        match factors {
            Some(factors) => {
                for (slot, &factor) in slots.zip(&factors[bag]) {
                    add_scaled(simd, &mut sum, factor, &rows[slot]);
                }
            }
            None => {
                for slot in slots {
                    add_scaled(simd, &mut sum, 1.0, &rows[slot]);
                }
            }
        }
        sum
    }
}
