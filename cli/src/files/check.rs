//! The pass that finds a fault in the files before anything is written.

use std::path::PathBuf;

use embank_api::spec::RowLayout;
use embank_api::{Code, Context, Result};

use super::repeats::Repeats;
use super::{BLOCK_NUMBERS, Input, Selection, block_rows, fault, state_width};

/// 64 MiB. More ids than this go through a temporary file.
const IDS_IN_MEMORY: usize = 1 << 23;

/// Some files, and what is to be read of each.
#[derive(Clone)]
pub struct Files {
    pub paths: Vec<PathBuf>,
    pub selection: Selection,
    pub layout: RowLayout,
}

impl Files {
    /// One at a time, since there may be thousands.
    pub fn inputs(&self) -> impl Iterator<Item = Result<Input>> {
        self.paths.iter().map(|path| Input::open(path, &self.selection, &self.layout))
    }

    /// Finds nulls, wrong widths and numbers that the table can't hold, in one share of each file.
    /// `progress` is told of rows read.
    pub fn check_numbers(&self, share: usize, shares: usize, progress: impl Fn(u64)) -> Result<()> {
        let RowLayout { dimension, dtype, optimizer, .. } = self.layout;
        let (dimension, state_width) = (dimension as usize, state_width(&self.layout));
        let (step, mut numbers) = (block_rows(dimension).max(1024), Vec::new());
        for input in self.inputs() {
            let Input { mut values, mut state, .. } = input?;
            state.iter_mut().chain([&mut values]).for_each(|part| part.narrow(share, shares));
            loop {
                numbers.clear();
                let rows = values.read(step, &mut numbers)?;
                if rows.is_empty() {
                    break;
                }
                check_range(&numbers, rows.start, dimension, dtype.largest())
                    .map_err(|error| values.locate(error))?;
                if let Some(state) = &mut state {
                    numbers.clear();
                    state.read(step, &mut numbers)?;
                    check_range(&numbers, rows.start, state_width, f32::MAX)
                        .map_err(|error| state.locate(error))?;
                    for (row, numbers) in rows.clone().zip(numbers.chunks_exact(state_width)) {
                        if let Some(at) = optimizer.impossible_state(dimension, numbers) {
                            let message =
                                format!("row {row}, position {at}: no training gives {}", numbers[at]);
                            return Err(state.locate(fault(message)));
                        }
                    }
                }
                progress(rows.end - rows.start);
            }
        }
        Ok(())
    }

    /// Finds nulls and repeats among the ids of all the files.
    pub fn check_ids(&self) -> Result<()> {
        const SORTING: &str = "sorting the ids in TMPDIR";
        let mut repeats = Repeats::new(IDS_IN_MEMORY);
        self.visit_ids(|_, _, ids| repeats.add(ids).or_code(Code::Unavailable, SORTING))?;
        let Some(repeated) = repeats.find().or_code(Code::Unavailable, SORTING)? else { return Ok(()) };
        let mut earlier = None;
        self.visit_ids(|path, first, ids| {
            for (row, _) in (first..).zip(ids).filter(|(_, id)| **id == repeated) {
                let here = format!("row {row} of {}", path.display());
                if let Some(earlier) = earlier.replace(here.clone()) {
                    return Err(fault(format!(
                        "the id {repeated} is repeated: it is in {earlier} and in {here}"
                    )));
                }
            }
            Ok(())
        })?;
        Err(fault("a file changed while it was read"))
    }

    fn visit_ids(&self, mut visit: impl FnMut(&PathBuf, u64, &[i64]) -> Result<()>) -> Result<()> {
        let mut ids = Vec::new();
        for (path, input) in self.paths.iter().zip(self.inputs()) {
            let mut part = input?.ids;
            loop {
                ids.clear();
                let rows = part.read(BLOCK_NUMBERS, &mut ids)?;
                if rows.is_empty() {
                    break;
                }
                visit(self.selection.ids_file.as_ref().unwrap_or(path), rows.start, &ids)?;
            }
        }
        Ok(())
    }
}

fn check_range(numbers: &[f32], first_row: u64, width: usize, largest: f32) -> Result<()> {
    let fits = |number: &f32| number.abs() <= largest;
    // Without an early exit the scan is vectorised.
    if numbers.iter().fold(true, |all, number| all & fits(number)) {
        return Ok(());
    }
    let at = numbers.iter().take_while(|number| fits(number)).count();
    let (row, position, number) = (first_row + (at / width) as u64, at % width, numbers[at]);
    let why = if number.is_nan() { "isn't a number" } else { "is too large for the table" };
    Err(fault(format!("row {row}, position {position}: {number} {why}")))
}
