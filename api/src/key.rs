//! Where an id lives. Stored data depends on these functions, so they never change.

use std::ops::RangeInclusive;

/// An id after mixing. Keys are spread evenly whatever the ids look like, and a shard owns one
/// contiguous range of them, so moving to another shard count copies ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Key(pub u64);

impl Key {
    /// The finaliser of SplitMix64, which is a bijection.
    #[inline(always)]
    pub fn of(id: i64) -> Self {
        let mut x = id as u64;
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(x ^ (x >> 31))
    }

    /// The inverse of [`Key::of`].
    pub fn id(self) -> i64 {
        let mut x = self.0;
        x = (x ^ (x >> 31) ^ (x >> 62)).wrapping_mul(0x3196_42b2_d24d_8ec3);
        x = (x ^ (x >> 27) ^ (x >> 54)).wrapping_mul(0x96de_1b17_3f11_9089);
        (x ^ (x >> 30) ^ (x >> 60)) as i64
    }

    #[inline(always)]
    pub fn shard(self, shards: u32) -> u32 {
        scale(self.0, shards as usize) as u32
    }
}

/// Maps all of `u64` onto `0..count`, keeping order.
#[inline(always)]
pub fn scale(value: u64, count: usize) -> usize {
    ((u128::from(value) * count as u128) >> 64) as usize
}

/// The keys that `shard` owns in a table of `shards`.
pub fn shard_range(shard: u32, shards: u32) -> RangeInclusive<Key> {
    let start = |shard: u32| (u128::from(shard) << 64).div_ceil(shards.into());
    Key(start(shard) as u64)..=Key((start(shard + 1) - 1) as u64)
}
