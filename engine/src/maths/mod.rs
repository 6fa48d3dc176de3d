//! The arithmetic on rows. Nothing here fuses a multiply with an add, so results don't depend on
//! the instruction set, beyond the order of one sum in row-wise Adagrad.

mod gradients;
mod hash;
mod initial;
mod optimizer;
mod precision;

pub use gradients::Gradients;
pub use hash::hash_words;
pub use initial::Initial;
pub use optimizer::{Settings, Step};
pub use precision::{pack, pack_stochastically, unpack};

use pulp::Simd;

/// Evaluates the body, compiled once for each instruction set, with the best that this CPU has.
/// What it calls must be inlined to benefit.
macro_rules! with_simd {
    (|$simd:ident| $body:expr) => {
        match pulp::Arch::new() {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3($simd) => pulp::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $body,
            ),
            _ => {
                let $simd = pulp::Scalar::new();
                $body
            }
        }
    };
}
pub(crate) use with_simd;

/// `target += factor * source`
#[inline(always)]
pub fn add_scaled<S: Simd>(simd: S, target: &mut [f32], factor: f32, source: &[f32]) {
    let (target, target_tail) = S::as_mut_simd_f32s(target);
    let (source, source_tail) = S::as_simd_f32s(source);
    let factors = simd.splat_f32s(factor);
    for (target, &source) in target.iter_mut().zip(source) {
        *target = simd.add_f32s(*target, simd.mul_f32s(factors, source));
    }
    for (target, source) in target_tail.iter_mut().zip(source_tail) {
        *target += factor * source;
    }
}

#[inline(always)]
fn sum_of_squares<S: Simd>(simd: S, numbers: &[f32]) -> f32 {
    let (numbers, tail) = S::as_simd_f32s(numbers);
    let mut sums = simd.splat_f32s(0.0);
    for &number in numbers {
        sums = simd.add_f32s(sums, simd.mul_f32s(number, number));
    }
    tail.iter().fold(simd.reduce_sum_f32s(sums), |sum, number| sum + number * number)
}
