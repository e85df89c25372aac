//! A parameter server and its client, whose results a crash does not change.
//!
//! A [`Pserver`] runs shards, which hold dense and sparse tables and their optimizers. Each trainer
//! has a [`Client`], through which it pulls weights and pushes gradients in lockstep with the others.
//! A shard that was killed loads a checkpoint, and the clients replay what it missed, unseen by
//! their callers. `docs/protocol.md` has the rules.
//!
//! A [`Job`] names the tables. [`Checkpoint`] reads them from disk, [`WarmStart`] carries them into
//! a new job, and [`status`] watches a live one.
//!
//! ```
//! use outrigger_pserver::*;
//! use outrigger_transport::{Options, TransportKind};
//!
//! # fn main() -> Result<(), Error> {
//! # let folder = tempfile::tempdir().unwrap();
//! let options = Options::new(TransportKind::Tcp.open()?, SERVICE);
//! let pserver = Pserver::bind(&"127.0.0.1:0".parse()?, 1, folder.path(), &options)?;
//! let shards = pserver.addresses().into_iter().map(Into::into).collect();
//! let serving = std::thread::spawn(|| pserver.run());
//!
//! let shape = Shape::Sparse { width: 2, rows: None };
//! let table = Table::new("embedding", shape, Init::Constant(1.0), Optimizer::Sgd { rate: 0.5 });
//! let mut client = Client::connect(&ClientOptions::new(shards, 0), &options)?;
//! client.join(&Job::new(1, vec![table]))?;
//!
//! let keys = client.route(&[42])?;
//! let gradient = client.pool().copy(&[2.0f32, -4.0])?;
//! client.push(vec![Gradient::Rows(0, keys.clone(), gradient)], 1, Vec::new)?;
//! let pulled = client.pull(&[Want::Rows(0, &keys)])?;
//! assert_eq!(pulled.values[0].as_slice::<f32>(), [0.0, 3.0]);
//!
//! client.finish(Vec::new)?;
//! client.goodbye();
//! assert_eq!(serving.join().unwrap()?, Outcome::Finished);
//! # Ok(())
//! # }
//! ```

mod checkpoint;
mod client;
mod echo;
mod error;
#[cfg(any(test, fuzzing))]
mod fixtures;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod generation;
mod job;
mod memory;
mod placement;
mod random;
mod server;
mod settings;
mod shard;
#[cfg(test)]
mod simulator;
pub mod status;
mod step;
mod storage;
mod store;
mod upload;
mod vectors;
mod wire;
mod workers;

pub use checkpoint::{Checkpoint, ColumnMap, ColumnSource, WarmStart};
#[doc(hidden)]
pub use checkpoint::{CheckpointFollower, CheckpointListing, LoadedCheckpoint};
pub use client::{
    Client, ClientOptions, Gradient, Keys, PendingPull, Pulled, Resume, Rows, Step, TableState,
    Want, Write, default_replay_memory,
};
pub use echo::echo;
pub use error::{Error, FailureKind, Origin};
pub use job::{Decay, Hyperparameters, Init, Job, Optimizer, Period, Schedule, Shape, Table};
pub use outrigger_transport::{Buf, BufMut, Pool, Setting, Severity};
pub use placement::ranks_of_worker;
pub use server::{Outcome, Pserver, Stopper};
pub use status::client::Stats;
pub use step::{Content, StepKind};
pub use store::Initializer;

/// The [`Options::service`](outrigger_transport::Options::service) of pservers and their clients.
pub const SERVICE: &str = "pserver";
