//! A record is a checksum, an id and a stored row. The checksum also covers the record's position
//! and a salt, so a record from an earlier lap of the ring or an earlier file fails it too.
//! `kernels/records.cu` has the same format.

use bytemuck::{cast_slice, cast_slice_mut};
use embank_api::key::Key;
use embank_api::plan::RECORD_HEAD_WORDS;

use crate::maths::{hash_words, with_simd};

fn checksum(salt: u64, position: u64, record: &[f32]) -> [u32; 2] {
    let (seed, words) = (Key::of((salt ^ position) as i64).0, cast_slice(&record[2..]));
    with_simd!(|_simd| [hash_words(seed as u32, words), hash_words((seed >> 32) as u32, words)])
}

pub fn write(salt: u64, position: u64, id: i64, row: &[f32], record: &mut [f32]) {
    cast_slice_mut(&mut record[2..RECORD_HEAD_WORDS]).copy_from_slice(&id.to_le_bytes());
    record[RECORD_HEAD_WORDS..].copy_from_slice(row);
    let checksum = checksum(salt, position, record);
    cast_slice_mut(&mut record[..2]).copy_from_slice(&checksum);
}

/// The id and the row, unless the record is damaged.
pub fn read(salt: u64, position: u64, record: &[f32]) -> Option<(i64, &[f32])> {
    let id = bytemuck::pod_read_unaligned(cast_slice(&record[2..RECORD_HEAD_WORDS]));
    (cast_slice::<_, u32>(&record[..2]) == checksum(salt, position, record))
        .then(|| (id, &record[RECORD_HEAD_WORDS..]))
}
