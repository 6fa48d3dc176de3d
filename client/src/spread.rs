//! Writes a reply's rows where the caller wants them, as they arrive.

pub(crate) struct Spread<'a> {
    out: &'a mut [u8],
    row_bytes: usize,
    /// For each row of `out`, the reply's row that it is. Empty if the two are the same.
    index_of: Vec<u32>,
    /// For each of the reply's rows, its first place in `out`. Then the end of `out`.
    firsts: Vec<u32>,
}

impl<'a> Spread<'a> {
    /// The reply's rows are in the order of their first places.
    pub fn new(out: &'a mut [f32], dimension: usize, index_of: Option<Vec<u32>>) -> Self {
        let index_of = index_of.unwrap_or_default();
        let (mut firsts, mut count) = (vec![0; index_of.len() + 1], 0);
        for (place, &index) in (0..).zip(&index_of) {
            // Without a branch, which would be mispredicted half the time.
            firsts[count] = place;
            count += usize::from(index as usize == count);
        }
        firsts[count] = index_of.len() as u32;
        Self { out: bytemuck::cast_slice_mut(out), row_bytes: dimension * size_of::<f32>(), index_of, firsts }
    }

    /// Takes the reply's bytes from `offset` on, once it has had all before them.
    pub fn write(&mut self, offset: usize, mut bytes: &[u8]) {
        let Self { out, row_bytes: width, index_of, firsts } = self;
        if index_of.is_empty() {
            return out[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        let (mut row, mut within) = (offset / *width, offset % *width);
        while !bytes.is_empty() {
            let (part, first) = (bytes.split_off(..bytes.len().min(*width - within)), firsts[row] as usize);
            let part = part.expect("no more is taken than is there");
            out[first * *width + within..][..part.len()].copy_from_slice(part);
            if within + part.len() == *width {
                // Every place up to the next new row repeats one that has arrived.
                for place in first + 1..firsts[row + 1] as usize {
                    let source = firsts[index_of[place] as usize] as usize * *width;
                    out.copy_within(source..source + *width, place * *width);
                }
            }
            (row, within) = (row + 1, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use embank_api::split::Distinct;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn repeats_are_filled_however_the_reply_is_cut_or_begun_again() {
        let rows_of = |ids: &[i64]| Vec::from_iter(ids.iter().flat_map(|&id| [id as f32, 0.1, -id as f32]));
        for seed in 0..500 {
            let mut random = StdRng::seed_from_u64(seed);
            let batch = Vec::from_iter((0..random.random_range(1..30)).map(|_| random.random_range(1..9)));
            let (Distinct { ids, index_of }, mut out) = (Distinct::of(&batch), vec![0.0; 3 * batch.len()]);
            let (reply, mut spread) = (rows_of(&ids), Spread::new(&mut out, 3, Some(index_of)));
            spread.write(0, &vec![7; random.random_range(0..size_of_val(&reply[..]))]);
            let size = random.random_range(1..40);
            for (number, chunk) in bytemuck::cast_slice::<_, u8>(&reply).chunks(size).enumerate() {
                spread.write(number * size, chunk);
            }
            assert_eq!(out, rows_of(&batch), "seed {seed}");
        }
    }
}
