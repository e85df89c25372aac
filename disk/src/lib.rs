//! Durable folders and file locks, on local and network file systems alike.
//!
//! This crate is a part of Outrigger, and promises no stable interface.

mod folder;
mod lock;

pub use folder::{create_folder, sync_folder};
pub use lock::{FolderLock, LockError, LockOutcome, try_lock};
