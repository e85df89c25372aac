//! Storage for checkpoints: its interface, S3-compatible object stores, and durable folders and
//! file locks on local and network file systems alike.
//!
//! This crate is a part of Outrigger, and promises no stable interface.

#[allow(missing_docs, reason = "the file operations need no more than their names")]
mod files;
mod folder;
mod lock;
mod s3;

pub use files::{ContentTag, Files, Listing, NewFile, ObjectFolder, StoredFile};
pub use folder::{create_folder, sync_folder};
pub use lock::{FolderLock, LockError, LockOutcome, try_lock};
pub use s3::{
    ReadAheadFolder, RetryPolicy, check_url, is_url, may_pass, open_url, open_url_for_reading,
    open_url_with,
};
