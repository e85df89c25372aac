//! A file as plain text: decompressed, decoded, and with every line, the last one too,
//! ending in a single `\n`. A line that is too long is cut short.

use std::io::{self, Read};
use std::path::Path;

use outrigger_text::{Charset, Decoder, Malformed};

use super::row::MAX_ROW_BYTES;
use crate::data::bytes::{self, Bytes};
use crate::error::{Error, Location, Result};
use crate::option_names::ENCODING;

const CHUNK_BYTES: usize = 64 << 10;

/// Reads a file line by line as UTF-8, whatever its compression, encoding and line ends.
pub(super) struct Lines {
    source: Decoder<Bytes>,
    chunk: Vec<u8>,
    /// How many bytes of `chunk` have been handed out.
    consumed: usize,
    /// The last byte that `source` gave, before line ends were changed.
    last_byte: u8,
    /// The length of the unfinished line with which the last chunk ended.
    line_bytes: usize,
}

impl Lines {
    pub fn open(path: &Path, charset: Charset) -> Result<Self> {
        let mut text = Self {
            source: Decoder::new(bytes::open(path)?, charset),
            chunk: Vec::new(),
            consumed: 0,
            last_byte: b'\n',
            line_bytes: 0,
        };
        text.refill().map_err(|cause| read_error(path, cause))?;
        Ok(text)
    }

    /// The text that comes next, without consuming it. After `open`, the file's first 64 KiB.
    pub fn peek(&self) -> &[u8] {
        &self.chunk[self.consumed..]
    }

    /// Appends the next line with its newline. Returns false at the end.
    pub fn next_line(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        loop {
            let text = self.peek();
            let end = memchr::memchr(b'\n', text).map(|newline| newline + 1);
            line.extend_from_slice(&text[..end.unwrap_or(text.len())]);
            if let Some(end) = end {
                self.consumed += end;
                return Ok(true);
            }
            self.refill()?;
            if self.chunk.is_empty() {
                return Ok(false);
            }
        }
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

    /// Drops the rest of a line that is too long. Enough of the line is left for its row to be
    /// refused, and the next line is not touched.
    fn cut_long_line(&mut self) {
        if self.line_bytes > MAX_ROW_BYTES {
            let Some(end) = memchr::memchr(b'\n', &self.chunk) else {
                self.chunk.clear();
                return;
            };
            self.chunk.drain(..end);
        }
        self.line_bytes = match memchr::memrchr(b'\n', &self.chunk) {
            Some(end) => self.chunk.len() - end - 1,
            None => self.line_bytes + self.chunk.len(),
        };
    }
}

pub(super) fn read_error(path: &Path, cause: io::Error) -> Error {
    match Malformed::cause_of(&cause) {
        Some(bytes) => Location::line(path, bytes.line).refuse(format!(
            "{bytes}; name the file's encoding with {ENCODING}, such as windows-1252, gbk or \
             shift_jis, or save it as UTF-8"
        )),
        None => Error::unreadable(path)(cause),
    }
}

/// Turns each CRLF and each lone CR into a line feed. `previous` is the byte before the chunk.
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

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::write::GzEncoder;

    use super::*;

    fn read(bytes: &[u8]) -> String {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        let (mut lines, mut text) =
            (Lines::open(file.path(), Charset::default()).unwrap(), Vec::new());
        while lines.next_line(&mut text).unwrap() {}
        String::from_utf8(text).unwrap()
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
