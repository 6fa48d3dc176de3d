//! Parquet, through its column API. Every kind of list is one repeated column there.

mod read;
mod write;

pub use read::Columns;
pub use write::Writer;

pub const MAGIC: &[u8] = b"PAR1";
