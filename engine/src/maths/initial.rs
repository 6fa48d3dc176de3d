use embank_api::key::Key;
use embank_api::spec::{Dtype, InitializerKind, RowLayout};

use super::hash::{GOLDEN, mix};
use super::{pack, unpack};

/// The share of a normal distribution within two deviations.
const WITHIN_TWO: f32 = 0.954_499_7;

/// Makes the row of an id that has never been written. Unwritten rows are stored nowhere, so this
/// function is part of the data format and never changes. For that reason it uses only arithmetic
/// that IEEE 754 defines to the last bit.
#[derive(Clone, Copy)]
pub struct Initial {
    seed: u64,
    offset: f32,
    scale: f32,
    /// The share of a normal distribution to draw from, or none for a uniform one.
    normal: Option<f32>,
    dtype: Dtype,
    /// In a serving shard, the row is rounded to this too, as a stored one would be.
    cached_as: Dtype,
}

impl Initial {
    pub fn new(layout: &RowLayout) -> Self {
        let initializer = &layout.initializer;
        let (first, second) = initializer.parameters();
        let normal = match initializer.kind {
            InitializerKind::Normal => Some(1.0),
            InitializerKind::TruncatedNormal => Some(WITHIN_TWO),
            InitializerKind::Uniform | InitializerKind::Constant => None,
        };
        Self {
            seed: Key::of(initializer.seed.wrapping_add(0x2545_f491_4f6c_dd1d)).0,
            offset: first as f32,
            scale: if normal.is_some() { second as f32 } else { second as f32 - first as f32 },
            normal,
            dtype: layout.dtype,
            cached_as: layout.dtype,
        }
    }

    pub fn cached_as(self, cached_as: Dtype) -> Self {
        Self { cached_as, ..self }
    }

    /// The weights in the table that trains them.
    #[inline(always)]
    pub fn fill(&self, id: i64, weights: &mut [f32]) {
        self.draw(id, weights);
        if self.dtype != Dtype::Float32 {
            let mut stored = [0.0; 32];
            for weights in weights.chunks_mut(2 * stored.len()) {
                let stored = &mut stored[..self.dtype.words(weights.len())];
                pack(self.dtype, weights, stored);
                unpack(self.dtype, stored, weights);
            }
        }
    }

    /// The weights as a lookup gives them. `scratch` has room for them as they are stored.
    #[inline(always)]
    pub fn fill_cached(&self, id: i64, weights: &mut [f32], scratch: &mut [f32]) {
        self.fill(id, weights);
        if self.cached_as != self.dtype {
            let stored = &mut scratch[..self.cached_as.words(weights.len())];
            pack(self.cached_as, weights, stored);
            unpack(self.cached_as, stored, weights);
        }
    }

    /// The weights as they are stored. `scratch` has the table's dimension.
    #[inline(always)]
    pub fn fill_stored(&self, id: i64, stored: &mut [f32], scratch: &mut [f32]) {
        if self.cached_as == self.dtype {
            self.draw(id, scratch)
        } else {
            self.fill(id, scratch)
        }
        pack(self.cached_as, scratch, stored);
    }

    /// Each column is hashed on its own, which vectorises.
    #[inline(always)]
    fn draw(&self, id: i64, weights: &mut [f32]) {
        let row = Key::of((Key::of(id).0 ^ self.seed) as i64).0;
        for (column, weight) in weights.iter_mut().enumerate() {
            let counter = (row as u32).wrapping_add((column as u32).wrapping_mul(GOLDEN));
            let bits = mix(mix(counter) ^ (row >> 32) as u32);
            *weight = (bits >> 8) as i32 as f32 / (1 << 24) as f32;
        }
        if let Some(share) = self.normal {
            for weight in weights.iter_mut() {
                // Symmetric, and short of both -1 and 1.
                let centred = (2.0 * *weight - 1.0) + 1.0 / (1 << 24) as f32;
                *weight = std::f32::consts::SQRT_2 * inverse_erf(share * centred);
            }
        }
        weights.iter_mut().for_each(|weight| *weight = self.offset + self.scale * *weight);
    }
}

/// The polynomials are from M. Giles, "Approximating the erfinv function" (2010).
#[inline(always)]
fn inverse_erf(x: f32) -> f32 {
    const CENTRE: [f32; 9] = [
        2.810_226_4e-8,
        3.432_739_4e-7,
        -3.523_387_7e-6,
        -4.391_506_5e-6,
        2.185_808_7e-4,
        -1.253_725e-3,
        -4.177_681_6e-3,
        0.246_640_73,
        1.501_409_4,
    ];
    const TAIL: [f32; 9] = [
        -2.002_142_6e-4,
        1.009_505_6e-4,
        1.349_343_2e-3,
        -3.673_428_4e-3,
        5.739_507_7e-3,
        -7.622_461_3e-3,
        9.438_870_5e-3,
        1.001_674,
        2.832_976_8,
    ];
    let w = (-logarithm((1.0 - x) * (1.0 + x))).max(0.0);
    let (centre, tail) = (polynomial(CENTRE, w - 2.5), polynomial(TAIL, w.sqrt() - 3.0));
    x * if w < 5.0 { centre } else { tail }
}

/// Of a positive, normal number, by the series of atanh for its mantissa.
#[inline(always)]
fn logarithm(x: f32) -> f32 {
    let exponent = (x.to_bits() as i32 - std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa = f32::from_bits((x.to_bits() as i32 - (exponent << 23)) as u32);
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    exponent as f32 * std::f32::consts::LN_2 + 2.0 * s * polynomial([1.0 / 7.0, 0.2, 1.0 / 3.0, 1.0], s * s)
}

/// The highest power comes first.
#[inline(always)]
fn polynomial<const N: usize>(coefficients: [f32; N], x: f32) -> f32 {
    coefficients.into_iter().fold(0.0, |sum, coefficient| sum * x + coefficient)
}
