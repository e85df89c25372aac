//! Both ends of a file's way from one shard to another: it leaves in chunks, and gets its name only
//! once all of them have arrived and passed their checks.

use std::io::{self, ErrorKind, Write};

use outrigger_disk::{NewFile, StoredFile};
use outrigger_transport::{Buf, Pool};

use super::catalog::Catalog;
use crate::Error;
use crate::checkpoint::checker::BlockChecker;
use crate::checkpoint::names::{self, FileName};

/// A file that is arriving, under a temporary name. A folder has at most one.
pub struct IncomingFile {
    pub name: FileName,
    /// The size of the whole file.
    pub bytes: u64,
    sink: Box<dyn NewFile>,
    checker: BlockChecker,
    has_failed_check: bool,
}

impl IncomingFile {
    pub fn begin(catalog: &Catalog, name: FileName, bytes: u64) -> Result<Self, Error> {
        let sink = catalog.files.create(names::INCOMING);
        let sink = sink.map_err(catalog.write_error(&name.to_string(), names::INCOMING))?;
        Ok(Self { name, bytes, sink, checker: BlockChecker::default(), has_failed_check: false })
    }

    /// How many bytes have arrived.
    pub fn offset(&self) -> u64 {
        self.checker.offset()
    }

    pub fn write(&mut self, catalog: &Catalog, chunk: &[u8]) -> Result<(), Error> {
        self.has_failed_check |= self.checker.update(chunk).is_err();
        let written = self.sink.write_all(chunk);
        written.map_err(catalog.write_error(&self.name.to_string(), names::INCOMING))
    }

    /// Makes the file durable under its name. If it is damaged, deletes it and returns `false`.
    pub fn finish(
        mut self,
        catalog: &mut Catalog,
        expected_crc: Option<u32>,
    ) -> Result<bool, Error> {
        if self.has_failed_check || self.checker.finish(expected_crc).is_err() {
            return catalog.remove_other(names::INCOMING).map(|()| false);
        }
        self.sink.sync().map_err(catalog.write_error(&self.name.to_string(), names::INCOMING))?;
        if !catalog.rename(names::INCOMING, self.name)? {
            return Ok(false);
        }
        catalog.add(self.name)?;
        Ok(catalog.is_intact(self.name))
    }
}

/// Reads `limit` bytes from `offset` on, or as many as the file has left.
pub fn read_chunk(
    file: &dyn StoredFile,
    offset: u64,
    limit: usize,
    pool: &Pool,
) -> io::Result<Buf> {
    let len = file.size().saturating_sub(offset).min(limit as u64) as usize;
    let mut chunk = pool.take(len).map_err(io::Error::other)?;
    let mut filled = 0;
    while filled < len {
        match file.read_at(&mut chunk[filled..], offset + filled as u64)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(chunk.freeze())
}
