//! Checks the blocks of a whole file, whatever they hold, while the file is copied or scrubbed.

use std::io::{self, ErrorKind, Read};

use crc32fast::Hasher;
use outrigger_disk::Files;
use rustix::io::Errno;

use super::FileReader;
use super::blocks::damaged;

/// Takes the raw bytes of a stream of blocks in slices of any size, and checks each CRC.
#[derive(Default)]
pub struct BlockChecker {
    crc: Hasher,
    /// How many bytes have been taken.
    offset: u64,
    part: BlockPart,
    /// The bytes so far of a length or a CRC that is split between two slices.
    field: Vec<u8>,
}

/// The part of a block to which the next byte belongs.
#[derive(Clone, Copy, Default)]
enum BlockPart {
    #[default]
    Length,
    Content {
        left: u64,
    },
    Crc {
        is_last: bool,
    },
    End,
}

/// Reads a file's raw bytes, and fails before its end if any block is damaged. A byte may be given
/// out before its block has been checked, so nothing counts until [`finish`](Self::finish) succeeds.
pub struct CheckedReader {
    file: FileReader,
    checker: BlockChecker,
    expected_crc: Option<u32>,
}

impl BlockChecker {
    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn update(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.offset += bytes.len() as u64;
        while !bytes.is_empty() {
            match self.part {
                BlockPart::Length => {
                    let Some(len) = self.take_field(&mut bytes) else { break };
                    self.crc.update(&len);
                    self.part = match u64::from_le_bytes(len) {
                        0 => BlockPart::Crc { is_last: true },
                        left => BlockPart::Content { left },
                    };
                }
                BlockPart::Content { left } => {
                    let (content, rest) = bytes.split_at(left.min(bytes.len() as u64) as usize);
                    self.crc.update(content);
                    bytes = rest;
                    self.part = match left - content.len() as u64 {
                        0 => BlockPart::Crc { is_last: false },
                        left => BlockPart::Content { left },
                    };
                }
                BlockPart::Crc { is_last } => {
                    let Some(crc) = self.take_field(&mut bytes) else { break };
                    if u32::from_le_bytes(crc) != self.crc.clone().finalize() {
                        return Err(damaged("a block failed its CRC"));
                    }
                    self.part = if is_last { BlockPart::End } else { BlockPart::Length };
                }
                BlockPart::End => return Err(damaged("it goes on past its end")),
            }
        }
        Ok(())
    }

    /// Checks that the stream has ended, and that its last CRC is the expected one, if that is known.
    pub fn finish(self, expected_crc: Option<u32>) -> io::Result<()> {
        if !matches!(self.part, BlockPart::End) {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if expected_crc.is_some_and(|expected| expected != self.crc.finalize()) {
            return Err(damaged("it is another shard's or run's"));
        }
        Ok(())
    }

    /// Moves bytes into the current field, and returns the field once it is complete.
    fn take_field<const LEN: usize>(&mut self, bytes: &mut &[u8]) -> Option<[u8; LEN]> {
        let (taken, rest) = bytes.split_at((LEN - self.field.len()).min(bytes.len()));
        self.field.extend_from_slice(taken);
        *bytes = rest;
        let field = self.field.as_slice().try_into().ok()?;
        self.field.clear();
        Some(field)
    }
}

impl CheckedReader {
    pub fn open(files: &dyn Files, name: &str, expected_crc: Option<u32>) -> io::Result<Self> {
        let file = FileReader::open(files, name)?;
        Ok(Self { file, checker: BlockChecker::default(), expected_crc })
    }

    /// The file's size in bytes.
    pub fn size(&self) -> u64 {
        self.file.size()
    }

    /// Reads and checks up to `limit` more bytes, and returns whether the file may have more.
    pub fn skip(&mut self, limit: u64) -> io::Result<bool> {
        Ok(io::copy(&mut self.take(limit), &mut io::sink())? == limit)
    }

    /// Checks the rest of the file.
    pub fn finish(mut self) -> io::Result<()> {
        self.skip(u64::MAX)?;
        self.checker.finish(self.expected_crc)
    }
}

impl Read for CheckedReader {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read(target)?;
        self.checker.update(&target[..len])?;
        Ok(len)
    }
}

/// Says what is wrong with a file, if `error` from reading it shows that it is damaged or lost.
pub fn damage_in(error: &io::Error) -> Option<String> {
    match error.kind() {
        ErrorKind::InvalidData => Some(error.to_string()),
        ErrorKind::UnexpectedEof => Some("it is cut short".into()),
        ErrorKind::NotFound => Some("it is missing".into()),
        // The disk has a bad sector, or the file system's own checks have failed.
        _ => matches!(Errno::from_io_error(error), Some(Errno::IO | Errno::BADMSG | Errno::UCLEAN))
            .then(|| error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::blocks::BlockWriter;

    fn check(bytes: &[u8], slice_len: usize, crc: u32) -> io::Result<()> {
        let mut checker = BlockChecker::default();
        bytes.chunks(slice_len).try_for_each(|slice| checker.update(slice))?;
        checker.finish(Some(crc))
    }

    #[test]
    fn slices_of_any_size_pass_and_every_flipped_bit_and_cut_is_damage() {
        let mut blocks = BlockWriter::new(Vec::new());
        blocks.write(b"some rows").unwrap();
        let (bytes, _, crc) = blocks.finish().unwrap();
        for slice_len in 1..=bytes.len() {
            check(&bytes, slice_len, crc).unwrap();
        }
        let is_damage = |bytes: &[u8], crc| damage_in(&check(bytes, 5, crc).unwrap_err()).is_some();
        assert!(is_damage(&bytes, crc ^ 1) && is_damage(&[&bytes[..], &[0]].concat(), crc));
        for bit in 0..8 * bytes.len() {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(is_damage(&flipped, crc) && is_damage(&bytes[..bit / 8], crc), "bit {bit}");
        }
    }
}
