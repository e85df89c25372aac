//! A file's bytes, decompressed if they begin as gzip or zstd does.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use crate::error::{Error, Result};

pub(super) type Bytes = Box<dyn Read + Send>;

pub(super) fn open(path: &Path) -> Result<Bytes> {
    let open = || -> io::Result<Bytes> {
        let mut file = BufReader::new(File::open(path)?);
        Ok(match file.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
            // The second is a skippable frame, with which pzstd begins.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Box::new(zstd::Decoder::with_buffer(file)?)
            }
            _ => Box::new(file),
        })
    };
    open().map_err(Error::unreadable(path))
}

/// Enough of the beginning to tell the format by.
pub(super) fn magic(path: &Path) -> Result<Vec<u8>> {
    let mut magic = Vec::new();
    open(path)?.take(8).read_to_end(&mut magic).map_err(Error::unreadable(path))?;
    Ok(magic)
}
