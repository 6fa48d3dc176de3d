//! What a put and an update do to one row on the CPU.

use embank_api::spec::Dtype;
use pulp::Simd;

use crate::config::Shape;
use crate::maths::{Gradients, Step, pack, pack_stochastically, unpack};
use crate::memory::Change;

pub struct Overwrite<'a> {
    pub shape: Shape,
    /// For each distinct id, the row of its last repeat.
    pub rows: Vec<u32>,
    pub values: &'a [f32],
    /// Empty if the optimiser starts afresh.
    pub state: &'a [f32],
}

impl Change for Overwrite<'_> {
    const READS_ROW: bool = false;

    #[inline(always)]
    fn apply<S: Simd>(&self, _: S, position: usize, weights: &mut [f32], state: &mut [f32], _: &mut [f32]) {
        let (row, Shape { dimension, dtype, .. }) = (self.rows[position] as usize, self.shape);
        pack(dtype, &self.values[row * dimension..][..dimension], weights);
        match self.state {
            [] => state.fill(0.0),
            all => state.copy_from_slice(&all[row * state.len()..][..state.len()]),
        }
    }
}

pub struct Descend<'a> {
    pub shape: Shape,
    pub gradients: Gradients<'a>,
    pub step: Step,
}

impl Change for Descend<'_> {
    const READS_ROW: bool = true;

    #[inline(always)]
    fn apply<S: Simd>(
        &self,
        simd: S,
        position: usize,
        stored: &mut [f32],
        state: &mut [f32],
        scratch: &mut [f32],
    ) {
        let Shape { dimension, dtype, .. } = self.shape;
        let (sum, scratch) = scratch.split_at_mut(dimension);
        let (unpacked, scratch) = scratch.split_at_mut(dimension);
        let gradient = self.gradients.sum(simd, position, sum);
        if dtype == Dtype::Float32 {
            return self.step.apply(simd, gradient, stored, state, scratch);
        }
        unpack(dtype, stored, unpacked);
        self.step.apply(simd, gradient, unpacked, state, scratch);
        pack_stochastically(dtype, self.gradients.ids[position], unpacked, gradient, stored);
    }
}
