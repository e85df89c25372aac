//! Keeps a shard's checkpoints in an object store too. `docs/object-stores.md` has the layout.
//!
//! An [`Uploader`] copies checkpoints there on a thread of its own, so that a slow or absent store
//! delays no step. A version is *complete* once every shard has uploaded it, and the store keeps the
//! two newest complete versions. A [`ShardStore`] finds them again for a shard that has lost its
//! folder.

mod lease;
mod prefix;
mod record;
mod shard_store;
#[cfg(test)]
mod tests;
mod thread;
mod writer;

pub use shard_store::ShardStore;
pub use thread::{UploadEvent, UploadQueue, Uploader};
pub use writer::Upload;
#[cfg(test)]
pub use {prefix::JobPrefix, thread::UploadCommand, writer::ShardWriter, writer::UploadError};
