//! A file of rows alone, which a checkpoint adds and later ones build on.

use std::io::{self, Read};

use super::blocks::{BlockReader, BlockWriter, damaged};
use super::files::NewFile;
use super::groups;
use crate::store::CopiedGroups;
use crate::wire::RowFile;

const MAGIC: [u8; 8] = *b"OTRGROWS";

pub struct RowWriter {
    /// Only its name is known yet.
    pub file: RowFile,
    blocks: BlockWriter<Box<dyn NewFile>>,
}

impl RowWriter {
    pub fn begin(file: RowFile, sink: Box<dyn NewFile>) -> io::Result<Self> {
        let mut blocks = BlockWriter::new(sink);
        blocks.write(&MAGIC).map(|()| Self { file, blocks })
    }

    pub fn append(&mut self, groups: CopiedGroups) -> io::Result<()> {
        groups::write(&mut self.blocks, groups)
    }

    pub fn finish(mut self) -> io::Result<RowFile> {
        groups::write_end(&mut self.blocks)?;
        let (mut sink, bytes, crc) = self.blocks.finish()?;
        sink.sync().map(|()| RowFile { bytes, crc, ..self.file })
    }
}

/// Finds most damage before anything long is read.
pub fn check_len(found: io::Result<u64>, file: &RowFile) -> io::Result<()> {
    match found {
        Ok(bytes) if bytes == file.bytes => Ok(()),
        Ok(bytes) => Err(damaged(format!("it has {bytes} bytes, not {}", file.bytes))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(damaged("it is missing")),
        Err(error) => Err(error),
    }
}

/// `read_groups` reads up to their end.
pub fn read<R: Read>(
    source: R,
    file: &RowFile,
    read_groups: impl FnOnce(&mut BlockReader<R>) -> io::Result<()>,
) -> io::Result<()> {
    let mut blocks = BlockReader::new(source);
    if blocks.read_u64()?.to_le_bytes() != MAGIC {
        return Err(damaged("it is not a row file"));
    }
    read_groups(&mut blocks)?;
    if blocks.finish()? == file.crc {
        Ok(())
    } else {
        Err(damaged("it is another shard's or run's"))
    }
}
