//! A node runs shards of tables. It answers any request for them, forwarding what other nodes own.
//!
//! [`Table`] is one table as a node or a Python process holds it, and [`serve`] puts tables on HTTP.
//! Both need Tokio's multi-threaded runtime: calls into the engine block the thread that makes
//! them, so that they can borrow a request and a disconnect can't stop one halfway.

mod bucket;
mod checkpoints;
mod config;
mod effort;
mod follow;
mod http;
mod local;
mod origin;
mod place;
mod reshard;
mod server;
mod shards;
mod source;
mod table;

pub use config::{Placement, TableConfig, read_manifest};
pub use effort::Progress;
pub use embank_engine::Workers;
pub use follow::Follower;
pub use http::Tokens;
pub use server::{ServerConfig, Tls, serve};
pub use source::{CheckpointReader, CheckpointSource};
pub use table::Table;
