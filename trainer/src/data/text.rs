//! A file as plain text: decompressed, without a byte-order mark, and with every line, the last
//! one too, ending in a single `\n`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use crate::error::{Error, Place, Result};

const CHUNK_BYTES: usize = 64 << 10;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";

/// Files that are mistaken for text, by how they begin, and what to do with each.
const NOT_TEXT: [(&[u8], &str); 8] = [
    (b"\xff\xfe", "this is UTF-16 text; save it as UTF-8"),
    (b"\xfe\xff", "this is UTF-16 text; save it as UTF-8"),
    (b"PK\x03\x04", "this is a zip archive or a workbook; unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "this is an Excel workbook; save it as CSV"),
    (b"PAR1\x15", "this is a Parquet file; convert it to CSV"),
    (b"\x28\xb5\x2f\xfd", "this is compressed with zstd; unpack it, or use gzip"),
    (b"\xfd7zXZ\0", "this is compressed with xz; unpack it, or use gzip"),
    (b"BZh91AY&SY", "this is compressed with bzip2; unpack it, or use gzip"),
];

pub(super) struct Text {
    source: Box<dyn Read + Send>,
    chunk: Vec<u8>,
    consumed: usize,
    /// The last byte that `source` gave, before line ends were changed.
    last_byte: u8,
}

impl Text {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = BufReader::new(File::open(path).map_err(Error::unreadable(path))?);
        let compressed = file.fill_buf().map_err(Error::unreadable(path))?.starts_with(GZIP_MAGIC);
        let source: Box<dyn Read + Send> =
            if compressed { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };

        let mut text = Self { source, chunk: Vec::new(), consumed: 0, last_byte: b'\n' };
        text.refill().map_err(Error::unreadable(path))?;
        if let Some((_, advice)) = NOT_TEXT.iter().find(|(magic, _)| text.chunk.starts_with(magic))
        {
            return Err(Place::file(path).refuse(*advice));
        }
        if text.chunk.starts_with(UTF8_MARK) {
            text.consumed = UTF8_MARK.len();
        }
        Ok(text)
    }

    /// The text that comes next, without consuming it. After `open`, the file's first 64 KiB.
    pub fn peek(&self) -> &[u8] {
        &self.chunk[self.consumed..]
    }

    /// Replaces the chunk with the next one, which is empty only at the end.
    fn refill(&mut self) -> io::Result<()> {
        self.chunk.clear();
        self.consumed = 0;
        while self.chunk.is_empty() {
            self.source.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut self.chunk)?;
            let Some(&last_byte) = self.chunk.last() else {
                if !matches!(self.last_byte, b'\n' | b'\r') {
                    self.chunk.push(b'\n');
                    self.last_byte = b'\n';
                }
                break;
            };
            let previous = std::mem::replace(&mut self.last_byte, last_byte);
            if previous == b'\r' || memchr::memchr(b'\r', &self.chunk).is_some() {
                unify_line_ends(&mut self.chunk, previous);
            }
        }
        Ok(())
    }
}

fn unify_line_ends(chunk: &mut Vec<u8>, mut previous: u8) {
    chunk.retain_mut(|byte| {
        let completes_crlf = (previous, *byte) == (b'\r', b'\n');
        previous = *byte;
        if *byte == b'\r' {
            *byte = b'\n';
        }
        !completes_crlf
    });
}

impl Read for Text {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.peek().is_empty() {
            self.refill()?;
        }
        let count = self.peek().read(out)?;
        self.consumed += count;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::write::GzEncoder;

    use super::*;

    fn read(bytes: &[u8]) -> String {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        io::read_to_string(Text::open(file.path()).unwrap()).unwrap()
    }

    #[test]
    fn every_line_ends_in_one_newline() {
        assert_eq!(read(b"\xef\xbb\xbfa\r\nb\rc\n\r\nd"), "a\nb\nc\n\nd\n");
        assert_eq!(read(b""), "");
    }

    #[test]
    fn a_crlf_cut_between_chunks_is_one_line_end() {
        let line = "x".repeat(CHUNK_BYTES - 1);
        assert_eq!(read(format!("{line}\r\n").as_bytes()), format!("{line}\n"));
        assert_eq!(read(format!("{line}\r\ny").as_bytes()), format!("{line}\ny\n"));
    }

    #[test]
    fn every_member_of_a_gzip_file_is_read() {
        let member = |text: &[u8]| {
            let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(text).unwrap();
            encoder.finish().unwrap()
        };
        assert_eq!(read(&[member(b"a\n"), member(b"b\n")].concat()), "a\nb\n");
    }
}
