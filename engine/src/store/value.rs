//! What RocksDB holds for a key: the stored row, and then a 32-bit stamp if it was written with
//! expiry on.

use embank_api::{Code, Result};

use crate::config::Shape;
use crate::maths::pack;

/// Gives a value's row and stamp.
pub fn split(shape: Shape, value: &[u8]) -> Result<(&[u8], Option<u32>)> {
    match value.split_at_checked(shape.bytes()) {
        Some((row, [])) => Ok((row, None)),
        Some((row, &[a, b, c, d])) => Ok((row, Some(u32::from_le_bytes([a, b, c, d])))),
        _ => {
            let (stored, expected) = (value.len(), shape.bytes());
            Err(Code::Corrupt.error(format!("a stored row has {stored} bytes instead of {expected}")))
        }
    }
}

/// The value of a row, in `buffer` if it needs one.
pub fn join<'a>(row: &'a [u8], stamp: Option<u32>, buffer: &'a mut Vec<u8>) -> &'a [u8] {
    let Some(stamp) = stamp else { return row };
    buffer.clear();
    buffer.extend_from_slice(row);
    buffer.extend_from_slice(&stamp.to_le_bytes());
    buffer
}

/// Makes values into rows as the caches hold them. In a serving shard those have no optimiser state,
/// and may have another dtype.
pub struct Decoder {
    stored: Shape,
    cached: Shape,
    /// RocksDB's values aren't aligned.
    row: Vec<f32>,
    weights: Vec<f32>,
}

impl Decoder {
    pub fn new(stored: Shape, cached: Shape) -> Self {
        let weights = vec![0.0; if stored.dtype == cached.dtype { 0 } else { stored.dimension }];
        Self { stored, cached, row: vec![0.0; stored.width().max(cached.width())], weights }
    }

    pub fn row(&mut self, value: &[u8]) -> Result<&[f32]> {
        let Self { stored, cached, row, weights } = self;
        bytemuck::cast_slice_mut(&mut row[..stored.width()]).copy_from_slice(split(*stored, value)?.0);
        if stored.dtype != cached.dtype {
            stored.unpack(row, weights);
            pack(cached.dtype, weights, &mut row[..cached.weight_len]);
        }
        Ok(&row[..cached.width()])
    }
}
