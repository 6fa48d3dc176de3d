use embank_api::request::Update;
use embank_api::split::Distinct;
use pulp::Simd;

use super::add_scaled;

/// The gradients of an update, grouped by id so that each id takes one step on their sum.
pub struct Gradients<'a> {
    pub ids: Vec<i64>,
    /// The terms of `ids[i]` are `terms[starts[i]..starts[i + 1]]`, in the request's order.
    starts: Vec<u32>,
    terms: Vec<Term>,
    rows: &'a [f32],
}

#[derive(Clone, Copy, Default)]
struct Term {
    row: u32,
    share: f32,
}

impl<'a> Gradients<'a> {
    pub fn group(update: &'a Update) -> Self {
        let Distinct { ids, index_of } = Distinct::of(&update.ids);
        // A counting sort. Counts sit two places up, so that placing the terms leaves the starts.
        let mut starts = vec![0_u32; ids.len() + 2];
        index_of.iter().for_each(|&index| starts[index as usize + 2] += 1);
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        let mut terms = vec![Term::default(); index_of.len()];
        let mut place = |position: usize, row: usize, share: f32| {
            let next = &mut starts[index_of[position] as usize + 1];
            terms[*next as usize] = Term { row: row as u32, share };
            *next += 1;
        };
        match &update.bags {
            None => (0..index_of.len()).for_each(|position| place(position, position, 1.0)),
            Some(bags) => {
                for (bag, range) in bags.ranges(index_of.len()).enumerate() {
                    range
                        .clone()
                        .for_each(|position| place(position, bag, bags.share(position, range.len())));
                }
            }
        }
        Self { ids, starts, terms, rows: &update.gradients }
    }

    /// The summed gradient of `ids[index]`. `scratch` has the table's dimension.
    #[inline(always)]
    pub fn sum<'s, S: Simd>(&'s self, simd: S, index: usize, scratch: &'s mut [f32]) -> &'s [f32] {
        let dimension = scratch.len();
        let row = |term: &Term| &self.rows[term.row as usize * dimension..][..dimension];
        match &self.terms[self.starts[index] as usize..self.starts[index + 1] as usize] {
            [only] if only.share == 1.0 => row(only),
            terms => {
                scratch.fill(0.0);
                for term in terms {
                    add_scaled(simd, scratch, term.share, row(term));
                }
                scratch
            }
        }
    }
}
