//! A file as plain text: decompressed, not UTF-16, without a byte-order mark, and with every line,
//! the last one too, ending in a single `\n`. A line that is too long is cut short.

use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::data::bytes::{self, Bytes};
use crate::data::row::MAX_ROW_BYTES;
use crate::error::{Error, Place, Result};

pub(super) const CHUNK_BYTES: usize = 64 << 10;

/// Files that are mistaken for text, by how they begin, and what to do with each.
const NOT_TEXT: [(&[u8], &str); 5] = [
    (b"PK\x03\x04", "this is a zip archive or a workbook; unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "this is an Excel workbook; save it as CSV"),
    (b"ARROW1\0", "this is an Arrow file; save it as Parquet"),
    (b"\xfd7zXZ\0", "this is compressed with xz; unpack it, or use gzip or zstd"),
    (b"BZh91AY&SY", "this is compressed with bzip2; unpack it, or use gzip or zstd"),
];

pub(super) struct Lines {
    source: Bytes,
    chunk: Vec<u8>,
    consumed: usize,
    /// The last byte that `source` gave, before line ends were changed.
    last_byte: u8,
    /// The length of the unfinished line with which the last chunk ended.
    line_bytes: usize,
}

impl Lines {
    pub fn open(path: &Path) -> Result<Self> {
        let source = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes::open(path)?);
        let mut text = Self {
            source: Box::new(source),
            chunk: Vec::new(),
            consumed: 0,
            last_byte: b'\n',
            line_bytes: 0,
        };
        text.refill().map_err(Error::unreadable(path))?;
        match NOT_TEXT.iter().find(|(magic, _)| text.chunk.starts_with(magic)) {
            Some((_, advice)) => Err(Place::file(path).refuse(*advice)),
            None => Ok(text),
        }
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
            self.cut_long_line();
        }
        Ok(())
    }

    /// Enough of the line is left for its row to be refused, and the next line is not touched.
    fn cut_long_line(&mut self) {
        if self.line_bytes > MAX_ROW_BYTES {
            match memchr::memchr(b'\n', &self.chunk) {
                // No row may hold a NUL, even if it is within the limit once its quotes are gone.
                Some(end) => drop(self.chunk.splice(..end, [0])),
                None => return self.chunk.clear(),
            }
        }
        self.line_bytes = match memchr::memrchr(b'\n', &self.chunk) {
            Some(end) => self.chunk.len() - end - 1,
            None => self.line_bytes + self.chunk.len(),
        };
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

impl Read for Lines {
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
        io::read_to_string(Lines::open(file.path()).unwrap()).unwrap()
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
