//! One checkpoint file: checked from end to end once, and then read table by table.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytemuck::cast_slice_mut;

use crate::checkpoint::blocks::{BlockReader, Bookmark};
use crate::checkpoint::format::{self, Head, ReadError};
use crate::store::{Identity, KEY_LEN, key_of};
use crate::wire::{Place, Progress};
use crate::{Error, Shape};

/// Dense weights are given out this many at a time.
const PIECE_LEN: usize = 1 << 18;

pub struct OpenFile {
    pub path: PathBuf,
    pub file: File,
}

pub struct CheckedFile {
    pub progress: Progress,
    file: OpenFile,
    place: Place,
    tables: Vec<Extent>,
}

struct Extent {
    start: Bookmark,
    rows: u64,
}

/// Reads on from an offset of its own.
struct Cursor<'a> {
    file: &'a File,
    offset: u64,
}

impl OpenFile {
    pub fn head(&self) -> Result<Head, ReadError> {
        format::read_head(&mut self.blocks())
    }

    /// Reads it all, and notes where each table starts.
    pub fn check(self, identity: &Identity, version: u64) -> Result<CheckedFile, ReadError> {
        let mut blocks = self.blocks();
        let Head { identity: found, progress, .. } = format::read_head(&mut blocks)?;
        if found != *identity {
            return Err(ReadError::Damaged("it is of another shard or run".into()));
        }
        if progress.version != version {
            return Err(ReadError::Damaged(format!("it holds step {}", progress.version)));
        }
        let mut tables = Vec::new();
        for table in &identity.job.tables {
            let (start, mut rows) = (blocks.bookmark(), 0);
            match table.shape {
                Shape::Dense { len } => {
                    blocks.skip(4 * table.planes() * identity.place.dense_range(len).len())?
                }
                Shape::Sparse { width, .. } => {
                    while let Some(count) = format::read_group_len(&mut blocks)? {
                        blocks.skip(4 * count * (KEY_LEN + table.planes() * width as usize))?;
                        rows += count as u64;
                    }
                }
            }
            tables.push(Extent { start, rows });
        }
        blocks.finish()?;
        Ok(CheckedFile { progress, file: self, place: identity.place, tables })
    }

    fn blocks(&self) -> BlockReader<Cursor<'_>> {
        BlockReader::new(Cursor { file: &self.file, offset: 0 })
    }
}

impl CheckedFile {
    pub fn row_count(&self, table: usize) -> u64 {
        self.tables.get(table).map_or(0, |extent| extent.rows)
    }

    pub fn dense<E: From<Error>>(
        &self,
        table: usize,
        len: u64,
        visit: &mut impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut blocks, len) = (self.start_of(table)?, self.place.dense_range(len).len());
        let mut piece = vec![0.0; len.min(PIECE_LEN)];
        for start in (0..len).step_by(PIECE_LEN) {
            piece.truncate(len - start);
            blocks.read_exact(cast_slice_mut(&mut piece)).map_err(self.unreadable())?;
            visit(&piece)?;
        }
        Ok(())
    }

    pub fn rows<E: From<Error>>(
        &self,
        table: usize,
        width: usize,
        planes: usize,
        visit: &mut impl FnMut(u64, &[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut blocks, mut row) = (self.start_of(table)?, vec![0.0; KEY_LEN + planes * width]);
        while let Some(count) = format::read_group_len(&mut blocks).map_err(self.unreadable())? {
            for _ in 0..count {
                blocks.read_exact(cast_slice_mut(&mut row)).map_err(self.unreadable())?;
                visit(key_of(&row), &row[KEY_LEN..][..width])?;
            }
        }
        Ok(())
    }

    fn start_of(&self, table: usize) -> Result<BlockReader<Cursor<'_>>, Error> {
        let open = |offset| Cursor { file: &self.file.file, offset };
        BlockReader::resume(self.tables[table].start, open).map_err(self.unreadable())
    }

    fn unreadable(&self) -> impl FnOnce(io::Error) -> Error {
        Error::disk("read", &self.file.path)
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(target, self.offset).inspect(|&len| self.offset += len as u64)
    }
}
