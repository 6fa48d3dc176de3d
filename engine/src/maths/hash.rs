//! Hashes in 32 bits, which vectorise and suit a GPU. `kernels/hash.cuh` has the same ones.

pub const GOLDEN: u32 = 0x9e37_79b9;

/// The finaliser of MurmurHash3.
#[inline(always)]
pub fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

/// A sum, so that its terms can be taken in any order. Changing one word always changes it.
#[inline(always)]
pub fn hash_words(seed: u32, words: &[u32]) -> u32 {
    let term = |(at, &word): (usize, &u32)| mix(word ^ seed.wrapping_add((at as u32).wrapping_mul(GOLDEN)));
    words.iter().enumerate().map(term).fold(seed, u32::wrapping_add)
}
