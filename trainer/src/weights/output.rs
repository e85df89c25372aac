//! The temporary file that a format's writer fills, at any offset.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::Pod;

use crate::error::{Error, Result};

static NEVER_STOP: AtomicBool = AtomicBool::new(false);

/// A model file that is being written, with a flag that cancels the writing.
#[derive(Clone, Copy)]
pub struct OutputFile<'a> {
    pub file: &'a File,
    /// The final name, for messages.
    pub path: &'a Path,
    /// Setting this flag makes the next write fail.
    pub stop: &'a AtomicBool,
}

impl<'a> OutputFile<'a> {
    pub fn new(file: &'a File, path: &'a Path) -> Self {
        Self { file, path, stop: &NEVER_STOP }
    }

    /// Writes `values` at `offset`, and returns the offset after them.
    pub fn write_at<T: Pod>(&self, values: &[T], offset: u64) -> Result<u64> {
        if self.stop.load(Ordering::Relaxed) {
            return Err(self.failure(ErrorKind::Interrupted.into()));
        }
        let written = self.file.write_all_at(bytemuck::cast_slice(values), offset);
        written.map_err(|cause| self.failure(cause))?;
        Ok(offset + size_of_val(values) as u64)
    }

    pub fn failure(&self, cause: io::Error) -> Error {
        Error::storage(self.path)(cause)
    }

    /// Makes the error for a size that no file can have.
    pub fn too_large(&self) -> Error {
        self.failure(ErrorKind::FileTooLarge.into())
    }
}
