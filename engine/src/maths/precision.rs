//! Weights as they are stored. In half precision two share each 32-bit word, and an odd row ends in
//! a zero. An int8 row is its step, its least weight, and for each weight a byte of steps above that.
//! A weight past the dtype's range is stored as the largest finite one.

use bytemuck::{cast_slice, cast_slice_mut};
use embank_api::key::Key;
use embank_api::spec::Dtype;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::hash::{GOLDEN, hash_words, mix};

const SIGN: u16 = 0x8000;
const LARGEST_FLOAT16: u16 = 0x7bff;
const LARGEST_BFLOAT16: u16 = 0x7f7f;

#[inline(always)]
pub fn unpack(dtype: Dtype, stored: &[f32], weights: &mut [f32]) {
    match dtype {
        Dtype::Float32 => weights.copy_from_slice(stored),
        Dtype::Float16 => cast_slice::<_, f16>(stored)[..weights.len()].convert_to_f32_slice(weights),
        Dtype::Bfloat16 => {
            for (weight, &half) in weights.iter_mut().zip(cast_slice::<_, u16>(stored)) {
                *weight = f32::from_bits(u32::from(half) << 16);
            }
        }
        Dtype::Int8 => {
            let (step, least) = (stored[0], stored[1]);
            for (weight, &steps) in weights.iter_mut().zip(cast_slice::<_, u8>(&stored[2..])) {
                *weight = least + step * f32::from(steps);
            }
        }
    }
}

/// Rounds to nearest.
#[inline(always)]
pub fn pack(dtype: Dtype, weights: &[f32], stored: &mut [f32]) {
    match dtype {
        Dtype::Float32 => return stored.copy_from_slice(weights),
        Dtype::Int8 => return quantise(weights, stored),
        Dtype::Float16 | Dtype::Bfloat16 => {}
    }
    let (halves, padding) = cast_slice_mut::<_, u16>(stored).split_at_mut(weights.len());
    padding.fill(0);
    let largest = if dtype == Dtype::Float16 {
        cast_slice_mut::<_, f16>(halves).convert_from_f32_slice(weights);
        LARGEST_FLOAT16
    } else {
        cast_slice_mut::<_, half::bf16>(halves).convert_from_f32_slice(weights);
        LARGEST_BFLOAT16
    };
    halves.iter_mut().for_each(|half| *half = (*half & SIGN) | (*half & !SIGN).min(largest));
}

#[inline(always)]
fn quantise(weights: &[f32], stored: &mut [f32]) {
    let largest = Dtype::Int8.largest();
    let least = weights.iter().copied().fold(largest, f32::min).max(-largest);
    let most = weights.iter().copied().fold(-largest, f32::max).min(largest);
    let step = (most - least) / 255.0;
    (stored[0], stored[1]) = (step, least);
    let (bytes, padding) = cast_slice_mut::<_, u8>(&mut stored[2..]).split_at_mut(weights.len());
    padding.fill(0);
    // The cast saturates, and makes zero of the NaN that a row of equal weights gives.
    bytes.iter_mut().zip(weights).for_each(|(steps, weight)| *steps = ((weight - least) / step + 0.5) as u8);
}

/// Replaces a row of halves, rounding each weight up with a chance that makes its mean exact.
///
/// The dice depend on the whole old row. On one weight alone, a gradient that comes again and again
/// would stop for good at the first value that it failed to move. `kernels/precision.cuh` is the same.
#[inline(always)]
pub fn pack_stochastically(dtype: Dtype, id: i64, weights: &[f32], gradient: &[f32], stored: &mut [f32]) {
    let row = hash_words(Key::of(id).0 as u32, cast_slice(stored));
    let columns = cast_slice_mut::<_, u16>(stored).iter_mut().zip(weights).zip(gradient).enumerate();
    for (column, ((half, weight), gradient)) in columns {
        // Adding zero turns -0 into 0, which the devices' sums may give differently.
        let dice =
            mix(mix(row.wrapping_add((column as u32).wrapping_mul(GOLDEN))) ^ (gradient + 0.0).to_bits());
        let (size, sign) = (weight.abs(), (weight.to_bits() >> 16) as u16 & SIGN);
        *half = sign
            | if dtype == Dtype::Bfloat16 {
                ((size.to_bits() + (dice >> 16)) >> 16).min(LARGEST_BFLOAT16.into()) as u16
            } else {
                // Subnormals are spaced like the numbers just above them, so they are rounded there.
                let least = f16::MIN_POSITIVE.to_f32_const();
                let (size, exponent) = if size < least { (size + least, 113) } else { (size, 112) };
                (((size.to_bits() + (dice >> 19)) >> 13) - (exponent << 10)).min(LARGEST_FLOAT16.into())
                    as u16
            };
    }
}
