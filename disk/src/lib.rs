//! Storage for checkpoints: its interface, and durable folders and file locks on local and network
//! file systems alike.
//!
//! This crate is a part of Outrigger, and promises no stable interface.

#[allow(missing_docs, reason = "the file operations need no more than their names")]
mod files;
mod folder;
mod lock;

pub use files::{ContentTag, Files, Listing, NewFile, ObjectFolder, StoredFile};
pub use folder::{create_folder, sync_folder};
pub use lock::{FolderLock, LockError, LockOutcome, try_lock};
