//! The files that tables are imported from and exported to. Each is streamed, whatever its size.

mod array;
pub mod check;
mod input;
mod npy;
mod output;
mod parquet;
mod repeats;
mod safetensors;
#[cfg(test)]
mod tests;

use embank_api::spec::RowLayout;
use embank_api::{Code, Context, Result};

pub use input::{Input, Selection};
pub use output::{Contents, Output};

const IDS: &str = "ids";
const VALUES: &str = "values";
const STATE: &str = "state";
/// The metadata that says whose state a file holds.
const OPTIMIZER_KEY: &str = "embank.optimizer";
/// Readers work on about this many numbers at a time, which stay in the CPU's cache.
const BLOCK_NUMBERS: usize = 1 << 16;

/// A file's named arrays: a Parquet file's columns, or tensors.
trait Container {
    fn names(&self) -> Vec<String>;
    fn ids(&self, name: &str) -> Result<Box<dyn Column<i64>>>;
    /// A row of another width is an error, now or when it is read.
    fn matrix(&self, name: &str, width: usize) -> Result<Box<dyn Column<f32>>>;
    fn metadata(&self, _key: &str) -> Option<String> {
        None
    }
}

trait Column<T>: Send {
    fn rows(&self) -> u64;
    /// Appends `rows` rows. `first` is past all that were read before.
    fn read(&mut self, first: u64, rows: usize, out: &mut Vec<T>) -> Result<()>;
}

/// Evenly spaced ids, all within int64.
#[derive(Clone, Copy)]
struct Counted {
    start: i64,
    step: i64,
    rows: u64,
}

impl Column<i64> for Counted {
    fn rows(&self) -> u64 {
        self.rows
    }

    fn read(&mut self, first: u64, rows: usize, out: &mut Vec<i64>) -> Result<()> {
        out.extend(
            (first as i64..).take(rows).map(|row| self.start.wrapping_add(self.step.wrapping_mul(row))),
        );
        Ok(())
    }
}

fn block_rows(width: usize) -> usize {
    BLOCK_NUMBERS.div_ceil(width)
}

fn optimizer_name(layout: &RowLayout) -> String {
    serde_json::json!(layout.optimizer).as_str().unwrap_or_default().into()
}

pub fn state_width(layout: &RowLayout) -> usize {
    layout.optimizer.state_len(layout.dimension as usize)
}

fn fault(message: impl Into<String>) -> embank_api::Error {
    Code::InvalidRequest.error(message)
}

fn as_id(row: u64, number: u64) -> Result<i64> {
    number
        .try_into()
        .or_code(Code::InvalidRequest, format_args!("row {row} has the id {number}, above int64"))
}
