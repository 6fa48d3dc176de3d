//! The optimisers. `kernels/step.cu` has the same formulas.

use bytemuck::{Pod, Zeroable};
use embank_api::spec::{Optimizer, OptimizerKind};
use pulp::Simd;

use super::{add_scaled, sum_of_squares};

/// The hyperparameters of one update, as the journal stores them and the kernels take them.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    pub learning_rate: f32,
    pub weight_decay: f32,
    pub eps: f32,
    /// One minus each of Adam's betas, which keeps more of their digits.
    pub fades: [f32; 2],
    /// Adam's step, or zero for each row to count its own.
    pub step: f32,
    pub beta: f32,
    pub l1: f32,
    pub l2: f32,
    /// Adam's step size at `step`, which is then the same for every row.
    pub adam_rate: f32,
}

impl Settings {
    /// The learning rate with Adam's correction of its moments' bias.
    #[inline(always)]
    fn adam_rate_at(&self, step: f32) -> f32 {
        let [first, second] = self.fades.map(|fade| -(step * (-fade).ln_1p()).exp_m1());
        self.learning_rate * second.sqrt() / first
    }
}

/// An optimiser with the hyperparameters of one update.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub kind: OptimizerKind,
    pub settings: Settings,
}

impl Step {
    pub fn new(optimizer: &Optimizer, learning_rate: Option<f32>, step: Option<u64>) -> Self {
        let [beta, l1, l2] = optimizer.ftrl().map(|number| number as f32);
        let mut settings = Settings {
            learning_rate: learning_rate.unwrap_or(optimizer.learning_rate as f32),
            weight_decay: optimizer.weight_decay as f32,
            eps: optimizer.eps() as f32,
            fades: optimizer.betas().map(|beta| (1.0 - beta) as f32),
            step: step.unwrap_or(0) as f32,
            beta,
            l1,
            l2,
            adam_rate: 0.0,
        };
        settings.adam_rate = settings.adam_rate_at(settings.step.max(1.0));
        Self { kind: optimizer.kind, settings }
    }

    /// `scratch` has the table's dimension.
    #[inline(always)]
    pub fn apply<S: Simd>(
        &self,
        simd: S,
        gradient: &[f32],
        weights: &mut [f32],
        state: &mut [f32],
        scratch: &mut [f32],
    ) {
        let Settings { learning_rate, weight_decay, eps, .. } = self.settings;
        let gradient = if weight_decay == 0.0 {
            gradient
        } else {
            scratch.copy_from_slice(gradient);
            add_scaled(simd, scratch, weight_decay, weights);
            scratch
        };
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
            OptimizerKind::Adam => self.adam(gradient, weights, state),
            OptimizerKind::Ftrl => self.ftrl(gradient, weights, state),
        }
    }

    /// As PyTorch's `SparseAdam`, which adds eps before it corrects the bias.
    #[inline(always)]
    fn adam(&self, gradient: &[f32], weights: &mut [f32], state: &mut [f32]) {
        let Settings { eps, fades, step, adam_rate, .. } = self.settings;
        let (count, moments) = state.split_last_mut().expect("Adam's state ends in the step");
        *count = if step > 0.0 { step } else { *count + 1.0 };
        let rate = if step > 0.0 { adam_rate } else { self.settings.adam_rate_at(*count) };
        let (means, squares) = moments.split_at_mut(weights.len());
        for (((weight, mean), square), gradient) in weights.iter_mut().zip(means).zip(squares).zip(gradient) {
            *mean += (gradient - *mean) * fades[0];
            *square += (gradient * gradient - *square) * fades[1];
            *weight -= rate * (*mean / (square.sqrt() + eps));
        }
    }

    /// FTRL-Proximal, as in McMahan et al. (2013). It divides by the learning rate, so at zero it rests.
    #[inline(always)]
    fn ftrl(&self, gradient: &[f32], weights: &mut [f32], state: &mut [f32]) {
        let Settings { learning_rate, beta, l1, l2, .. } = self.settings;
        if learning_rate == 0.0 {
            return;
        }
        let (z, n) = state.split_at_mut(weights.len());
        for (((weight, z), n), gradient) in weights.iter_mut().zip(z).zip(n).zip(gradient) {
            let root_before = n.sqrt();
            *n += gradient * gradient;
            *z += gradient - (n.sqrt() - root_before) / learning_rate * *weight;
            *weight = (z.clamp(-l1, l1) - *z) / ((beta + n.sqrt()) / learning_rate + l2);
        }
    }
}
