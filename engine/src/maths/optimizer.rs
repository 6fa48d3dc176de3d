use embank_api::spec::OptimizerKind;
use pulp::Simd;

use super::{add_scaled, sum_of_squares};

/// An optimiser with the hyperparameters of one update.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub kind: OptimizerKind,
    pub learning_rate: f32,
    pub eps: f32,
}

impl Step {
    #[inline(always)]
    pub fn apply<S: Simd>(&self, simd: S, gradient: &[f32], weights: &mut [f32], state: &mut [f32]) {
        let Self { learning_rate, eps, .. } = *self;
        match self.kind {
            OptimizerKind::Sgd => add_scaled(simd, weights, -learning_rate, gradient),
            OptimizerKind::Adagrad => {
                for ((weight, sum), gradient) in weights.iter_mut().zip(state).zip(gradient) {
                    *sum += gradient * gradient;
                    *weight -= learning_rate * (gradient / (sum.sqrt() + eps));
                }
            }
            OptimizerKind::RowwiseAdagrad => {
                state[0] += sum_of_squares(simd, gradient) / gradient.len() as f32;
                add_scaled(simd, weights, -learning_rate / (state[0].sqrt() + eps), gradient);
            }
        }
    }
}
