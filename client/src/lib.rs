//! The Rust client of Embank.
//!
//! ```no_run
//! # async fn example() -> embank_api::Result<()> {
//! use embank_api::request::Lookup;
//! use embank_client::{Options, Table};
//!
//! let table = Table::connect("http://127.0.0.1:7400", "movies", &Options::default()).await?;
//! let rows = table.lookup(&Lookup::of(&[1, 2, 3])).await?;
//! # Ok(())
//! # }
//! ```

mod checkpoints;
mod layout;
mod node;
pub mod replicas;
pub mod route;
mod shard;
mod spread;
mod table;

pub use node::{Call, Node, Options, install_tls_provider};
pub use shard::RemoteShard;
pub use table::{Session, Table};
