//! What every part of Embank agrees on: the table spec, requests and their encodings, where an id
//! lives, and what describes a checkpoint. Nothing here does IO.

pub mod checkpoint;
mod error;
pub mod follow;
pub mod key;
pub mod manifest;
pub mod pages;
pub mod plan;
pub mod request;
pub mod reshard;
pub mod spec;
pub mod split;
pub mod stats;
pub mod status;
pub mod wire;

pub use error::{Code, Context, Error, Result};

/// The port that nodes listen on unless told otherwise.
pub const DEFAULT_PORT: u16 = 7400;
