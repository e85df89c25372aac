//! Opens a file as a stream of bytes, and decompresses gzip and zstd.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use crate::error::{Error, Result};

/// The decompressed content of a file.
pub(super) type Bytes = Box<dyn Read + Send>;

pub(super) fn open(path: &Path) -> Result<Bytes> {
    let open = || -> io::Result<Bytes> {
        let mut file = BufReader::new(File::open(path)?);
        Ok(match file.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
            // The second pattern is a skippable frame, which pzstd writes first.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Box::new(zstd::Decoder::with_buffer(file)?)
            }
            _ => Box::new(file),
        })
    };
    open().map_err(Error::unreadable(path))
}

/// Reads enough of a file's first bytes to recognise its format.
pub(super) fn magic(path: &Path) -> Result<Vec<u8>> {
    let mut magic = Vec::new();
    open(path)?.take(512).read_to_end(&mut magic).map_err(Error::unreadable(path))?;
    Ok(magic)
}

/// If `start` is the beginning of a well-known binary format that is not supported, returns advice
/// for the user.
pub(super) fn unsupported_format(start: &[u8]) -> Option<&'static str> {
    // A table's header may begin with the same letters, so those formats need a binary byte too.
    let is_binary = start.iter().any(|&byte| byte < b'\t');
    Some(match start {
        [b'P', b'K', 3, 4, ..] => {
            "this is a zip archive or a workbook; unpack it, or save it as CSV"
        }
        [0xd0, 0xcf, 0x11, 0xe0, ..] => "this is an Excel workbook; save it as CSV",
        [0xff, 0xff, 0xff, 0xff, ..] | [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] => {
            "this is an Arrow (Feather) file; save it as Parquet"
        }
        [b'O', b'b', b'j', 1, ..] => "this is an Avro file; save it as Parquet",
        [b'O', b'R', b'C', ..] if is_binary => "this is an ORC file; save it as Parquet",
        [b'P', b'A', b'R', b'E', ..] if is_binary => {
            "this is an encrypted Parquet file; save it without encryption"
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => {
            "this is a NumPy file; save it as Parquet or CSV"
        }
        [0x89, b'H', b'D', b'F', ..] => "this is an HDF5 file; save it as Parquet",
        [0x80, 2..=5, ..] => "this is a Python pickle; save it as Parquet",
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            "this is compressed with xz; unpack it, or use gzip or zstd"
        }
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', b'&', b'S', b'Y', ..] => {
            "this is compressed with bzip2; unpack it, or use gzip or zstd"
        }
        [4, 0x22, 0x4d, 0x18, ..] => "this is compressed with LZ4; unpack it, or use gzip or zstd",
        _ if start.starts_with(b"SQLite format 3\0") => {
            "this is an SQLite database; export its table as CSV"
        }
        _ if is_binary && start.get(257..262) == Some(b"ustar") => {
            "this is a tar archive; unpack it"
        }
        // A record's length in eight bytes, its checksum, and the first tag of a tf.Example.
        [_, _, _, 0, 0, 0, 0, 0, _, _, _, _, 0x0a, ..] => {
            "this is a TFRecord file; save it as Parquet"
        }
        _ => return None,
    })
}
