//! One shard of a table.
//!
//! A row's newest copy is in the first of these that has one: GPU tier, memory tier, write-back
//! queue, SSD tier, RocksDB. None of them has to survive a crash. What survives is the *base*, a hard-linked
//! copy of RocksDB as of the last *cut*, and the journal of the requests since. A cut marks the
//! dirty rows in an instant and writes them in the background; it trims the journal, takes a
//! checkpoint and ends a clean stop.

mod admission;
mod changes;
mod checksum;
mod config;
mod cut;
mod disk;
mod expiry;
mod ghosts;
mod gpu;
mod host;
mod import;
mod in_place;
mod journal;
mod maths;
mod memory;
mod pace;
mod running;
mod serving;
mod shard;
mod slab;
mod ssd;
mod stack;
mod store;
mod system;
mod timing;
mod warm;
mod workers;
mod write;

pub use config::{Clock, Moment, ShardConfig, Tuning};
pub use disk::*;
pub use gpu::gpu_needs;
pub use in_place::{GpuArrays, GpuRequest};
pub use pace::gently;
pub use serving::ServingShard;
pub use shard::Shard;
pub use workers::Workers;
