//! A job's configuration, shared by the `outrigger` command and the Python package.
//!
//! Each program reads its own flags or keyword arguments into the plain structs here:
//!
//! - [`Connection`] and [`Listener`] give the transport's options, with the job's [`Token`].
//! - [`Pservers`] expands a list of hosts into [`Shards`].
//! - [`PserverConfig`] binds a pserver process, and [`RankConfig`] connects one trainer.
//!
//! [`scheduler`] finds a process's rank in its environment, and [`RankFolder`] keeps a rank's files.

mod background;
mod default_token;
pub mod environment;
mod interfaces;
mod locked_memory;
mod network;
mod nodelist;
mod pserver;
mod rank;
mod rank_folder;
pub mod scheduler;
mod shards;
mod token;
pub mod values;

pub use background::BackgroundPserver;
pub use interfaces::interface_addresses;
pub use network::{Connection, HttpListener, Listener, every_address};
pub use nodelist::MAX_COUNT;
pub use pserver::{BoundPserver, PserverConfig};
pub use rank::{EmbeddedPserver, RankConfig};
pub use rank_folder::RankFolder;
pub use shards::{PSERVER_PORT, Ports, Pservers, Shards, pserver_address, require_trainers};
pub use token::{TOKEN_VARIABLE, Token, TokenSource};
