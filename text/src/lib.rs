//! Decodes the text files that users give to the `outrigger` command, and formats the
//! figures that it prints (see [`units`]).
//!
//! A file is in the encoding that its byte-order mark names, or else in the one that the caller
//! names. Nothing is guessed, and bytes that do not decode are an error that gives their line.
//!
//! **This crate has no public API.** It is published so that the command can be installed.

pub mod colour;
mod escape;
pub mod units;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use encoding_rs::DecoderResult;
use serde::{Deserialize, Serialize};

pub use escape::{escape, is_misleading};

const BUFFER_BYTES: usize = 64 << 10;

/// A character encoding, named as in the WHATWG Encoding Standard.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&'static str")]
pub struct Charset(&'static encoding_rs::Encoding);

impl Default for Charset {
    fn default() -> Self {
        Self(encoding_rs::UTF_8)
    }
}

impl FromStr for Charset {
    type Err = &'static str;

    fn from_str(label: &str) -> Result<Self, Self::Err> {
        encoding_rs::Encoding::for_label_no_replacement(label.as_bytes())
            .map(Self)
            .ok_or("give an encoding such as utf-8, windows-1252, gbk, shift_jis or utf-16le")
    }
}

impl TryFrom<String> for Charset {
    type Error = &'static str;

    fn try_from(label: String) -> Result<Self, Self::Error> {
        label.parse()
    }
}

impl From<Charset> for &'static str {
    fn from(charset: Charset) -> Self {
        charset.0.name()
    }
}

/// Bytes that are not valid in a file's encoding.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("the line is not {} text", charset.0.name())]
pub struct Malformed {
    /// The line that holds the bytes, from 1.
    pub line: u64,
    /// Whether the file ends in the middle of a character.
    pub is_truncated: bool,
    charset: Charset,
}

impl Malformed {
    /// Extracts the `Malformed` from an I/O error of this crate, if bad bytes caused the error.
    pub fn cause_of(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().copied()
    }
}

/// Reads a whole file, which is UTF-8 unless it has a byte-order mark. A file of more than
/// `max_bytes` gives [`io::ErrorKind::FileTooLarge`].
pub fn read(path: &Path, max_bytes: u64) -> io::Result<String> {
    let decoder = Decoder::new(File::open(path)?, Charset::default());
    let mut text = Vec::new();
    if decoder.take(max_bytes + 1).read_to_end(&mut text)? as u64 > max_bytes {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(String::from_utf8(text).expect("the decoder gives UTF-8"))
}

/// Turns a stream into UTF-8 without a byte-order mark.
///
/// The decoder gives all the text before a [`Malformed`] byte, then that error, and then nothing
/// more.
pub struct Decoder<R> {
    source: BufReader<R>,
    decoder: encoding_rs::Decoder,
    buffer: Box<[u8]>,
    /// The part of `buffer` that has been decoded and not yet consumed.
    unread: Range<usize>,
    /// The counts of line feeds and of carriage returns so far. A file may end its lines with
    /// either.
    line_ends: [u64; 2],
    has_ended: bool,
    /// A decoding error that is held back until the text before it has been consumed.
    error: Option<Malformed>,
}

impl<R: Read> Decoder<R> {
    /// Decodes `source` from `charset`, unless a byte-order mark names another encoding.
    pub fn new(source: R, charset: Charset) -> Self {
        Self {
            source: BufReader::with_capacity(BUFFER_BYTES, source),
            decoder: charset.0.new_decoder(),
            buffer: vec![0; BUFFER_BYTES].into(),
            unread: 0..0,
            line_ends: [0; 2],
            has_ended: false,
            error: None,
        }
    }

    /// Refills `buffer` with the next piece of decoded text.
    fn decode_more(&mut self) -> io::Result<()> {
        let bytes = self.source.fill_buf()?;
        let is_last = bytes.is_empty();
        let (result, read, written) =
            self.decoder.decode_to_utf8_without_replacement(bytes, &mut self.buffer, is_last);
        self.source.consume(read);
        self.unread = 0..written;
        for (count, byte) in self.line_ends.iter_mut().zip(*b"\n\r") {
            *count += memchr::memchr_iter(byte, &self.buffer[..written]).count() as u64;
        }
        if let DecoderResult::Malformed(..) = result {
            let line = self.line_ends[0].max(self.line_ends[1]) + 1;
            let charset = Charset(self.decoder.encoding());
            self.error = Some(Malformed { line, is_truncated: is_last, charset });
        }
        self.has_ended = is_last || self.error.is_some();
        Ok(())
    }
}

impl<R: Read> BufRead for Decoder<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() && !self.has_ended {
            self.decode_more()?;
        }
        if self.unread.is_empty()
            && let Some(error) = self.error.take()
        {
            return Err(io::Error::new(io::ErrorKind::InvalidData, error));
        }
        Ok(&self.buffer[self.unread.clone()])
    }

    fn consume(&mut self, count: usize) {
        self.unread.start += count;
    }
}

impl<R: Read> Read for Decoder<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8], label: &str) -> Result<String, (u64, bool)> {
        io::read_to_string(Decoder::new(bytes, label.parse().unwrap())).map_err(|error| {
            let cause = Malformed::cause_of(&error).unwrap();
            (cause.line, cause.is_truncated)
        })
    }

    #[test]
    fn a_byte_order_mark_overrides_the_named_encoding() {
        assert_eq!(decode(b"\xb1\xb1\xbe\xa9", "gbk").unwrap(), "北京");
        assert_eq!(decode(b"\x93\x8c\x8b\x9e", "shift_jis").unwrap(), "東京");
        assert_eq!(decode(b"\xef\xbb\xbfK\xc3\xb6ln", "gbk").unwrap(), "Köln");
        assert_eq!(decode(b"\xff\xfeK\0\xf6\0", "utf-8").unwrap(), "Kö");
        assert_eq!(decode(b"\xfe\xff\0K\0\xf6", "utf-8").unwrap(), "Kö");
    }

    #[test]
    fn bytes_that_do_not_decode_are_an_error_with_their_line() {
        for end in ["\n", "\r\n", "\r"] {
            let start = format!("é{end}").repeat(BUFFER_BYTES);
            let bytes = [start.as_bytes(), b"K\xf6ln\n"].concat();
            assert_eq!(decode(&bytes, "utf-8"), Err((BUFFER_BYTES as u64 + 1, false)));
        }
        assert_eq!(decode(b"\xff\xfe\n\0\0\xd8a\0", "utf-8"), Err((2, false)));
        assert_eq!(decode(b"a\n\xc3", "utf-8"), Err((2, true)));
    }

    #[test]
    fn a_replacement_character_in_the_file_is_text() {
        assert_eq!(decode("a\u{fffd}".as_bytes(), "utf-8").unwrap(), "a\u{fffd}");
    }
}
