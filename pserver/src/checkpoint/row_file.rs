//! A row file holds only sparse rows. Each incremental checkpoint adds one, and later checkpoints
//! build on it.

use std::io::{self, Read};
use std::ops::Range;

use outrigger_disk::NewFile;

use super::blocks::{BlockReader, BlockWriter, damaged};
use super::groups;
use crate::store::CopiedGroups;
use crate::wire::RowFile;

const MAGIC: [u8; 8] = *b"OTRGROWS";

/// Writes one row file, a few groups of rows at a time.
pub struct RowWriter {
    /// The file's entry for the manifest. Its length and checksum are not set until `finish`.
    pub file: RowFile,
    blocks: BlockWriter<Box<dyn NewFile>>,
}

impl RowWriter {
    pub fn begin(file: RowFile, sink: Box<dyn NewFile>) -> io::Result<Self> {
        let mut blocks = BlockWriter::new(sink);
        blocks.write(&MAGIC)?;
        Ok(Self { file, blocks })
    }

    pub fn append(&mut self, groups: CopiedGroups) -> io::Result<()> {
        groups::write(&mut self.blocks, groups)
    }

    /// Adds consecutive rows of one set, as one group.
    pub fn append_run(&mut self, set: usize, rows: Range<u32>, values: &[f32]) -> io::Result<()> {
        groups::write_one(&mut self.blocks, set, &[rows], bytemuck::cast_slice(values))
    }

    /// Ends the file, makes its bytes durable, and returns its entry for the manifest.
    pub fn finish(mut self) -> io::Result<RowFile> {
        groups::write_end(&mut self.blocks)?;
        let (mut sink, bytes, crc) = self.blocks.finish()?;
        sink.sync().map(|()| RowFile { bytes, crc, ..self.file })
    }
}

/// Compares the length that was `found` for a row file with the manifest's. This finds most damage
/// before anything long is read.
pub fn check_len(found: io::Result<u64>, file: &RowFile) -> io::Result<()> {
    match found {
        Ok(bytes) if bytes == file.bytes => Ok(()),
        Ok(bytes) => Err(damaged(format!("it has {bytes} bytes, not {}", file.bytes))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(damaged("it is missing")),
        Err(error) => Err(error),
    }
}

/// Reads a row file, and checks that it is the one that the manifest lists. `read_groups` must read
/// all of the groups, up to their end marker.
pub fn read<R: Read, E: From<io::Error>>(
    source: R,
    file: &RowFile,
    read_groups: impl FnOnce(&mut BlockReader<R>) -> Result<(), E>,
) -> Result<(), E> {
    let mut blocks = BlockReader::new(source);
    read_start(&mut blocks)?;
    read_groups(&mut blocks)?;
    Ok(read_end(blocks, file)?)
}

/// Reads what precedes a row file's groups.
pub fn read_start(blocks: &mut BlockReader<impl Read>) -> io::Result<()> {
    let is_row_file = blocks.read_u64()?.to_le_bytes() == MAGIC;
    if is_row_file { Ok(()) } else { Err(damaged("it is not a row file")) }
}

/// Checks that nothing follows the groups, and that the file was the one that the manifest lists.
pub fn read_end(blocks: BlockReader<impl Read>, file: &RowFile) -> io::Result<()> {
    if blocks.finish()? == file.crc {
        Ok(())
    } else {
        Err(damaged("it is another shard's or run's"))
    }
}
