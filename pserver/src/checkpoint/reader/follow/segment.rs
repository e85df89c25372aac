//! A segment holds the weights that were taken from one file of a checkpoint, without keys and
//! optimizer state. It is in memory if it fits, and otherwise in a temporary file.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::Error;

/// A temporary file is written this many bytes at a time.
const WRITE_BYTES: usize = 1 << 20;

/// Weights that never change.
pub enum Segment {
    InMemory(Box<[f32]>),
    /// The file has no name, so it is gone when it is closed.
    OnDisk(File),
}

/// Collects the weights of a [`Segment`].
pub struct SegmentWriter {
    /// The bytes beyond which the segment goes to disk.
    memory: usize,
    /// The weights that are not in `file`.
    values: Vec<f32>,
    file: Option<File>,
}

impl Segment {
    /// Fills `weights` from the value at `offset` on.
    pub fn read(&self, offset: u64, weights: &mut [f32]) -> Result<(), Error> {
        match self {
            Self::InMemory(values) => {
                weights.copy_from_slice(&values[offset as usize..][..weights.len()]);
                Ok(())
            }
            Self::OnDisk(file) => file
                .read_exact_at(cast_slice_mut(weights), 4 * offset)
                .map_err(Error::temporary_file("read")),
        }
    }

    /// The bytes that the segment takes in memory.
    pub fn memory(&self) -> usize {
        match self {
            Self::InMemory(values) => size_of_val(&values[..]),
            Self::OnDisk(_) => 0,
        }
    }
}

impl SegmentWriter {
    pub fn new(memory: usize) -> Self {
        Self { memory, values: Vec::new(), file: None }
    }

    pub fn append(&mut self, weights: &[f32]) -> Result<(), Error> {
        self.values.extend_from_slice(weights);
        let limit = if self.file.is_some() { WRITE_BYTES } else { self.memory };
        if size_of_val(&self.values[..]) > limit { self.flush() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<Segment, Error> {
        if self.file.is_some() {
            self.flush()?;
        }
        Ok(self.file.map_or_else(|| Segment::InMemory(self.values.into()), Segment::OnDisk))
    }

    fn flush(&mut self) -> Result<(), Error> {
        let mut write = || {
            let file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
            self.file.insert(file).write_all(cast_slice(&self.values))
        };
        write().map_err(Error::temporary_file("write"))?;
        self.values.clear();
        Ok(())
    }
}
