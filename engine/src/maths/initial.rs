use embank_api::key::Key;
use embank_api::spec::Initializer;

/// Makes the row of an id that has never been written. Unwritten rows are stored nowhere, so this
/// function is part of the data format and never changes.
#[derive(Clone, Copy)]
pub struct Initial {
    seed: u64,
    low: f32,
    span: f32,
}

impl Initial {
    pub fn new(initializer: &Initializer) -> Self {
        let (low, high) = initializer.bounds();
        let seed = Key::of(initializer.seed.wrapping_add(0x2545_f491_4f6c_dd1d)).0;
        Self { seed, low: low as f32, span: high as f32 - low as f32 }
    }

    /// Each column is hashed on its own in 32 bits, which vectorises.
    #[inline(always)]
    pub fn fill(&self, id: i64, weights: &mut [f32]) {
        let row = Key::of((Key::of(id).0 ^ self.seed) as i64).0;
        for (column, weight) in weights.iter_mut().enumerate() {
            let counter = (row as u32).wrapping_add((column as u32).wrapping_mul(0x9e37_79b9));
            let bits = mix(mix(counter) ^ (row >> 32) as u32);
            *weight = self.low + self.span * ((bits >> 8) as i32 as f32 / (1 << 24) as f32);
        }
    }
}

/// The finaliser of MurmurHash3.
#[inline(always)]
fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}
