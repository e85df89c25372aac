//! Tells a text file's format from its first lines. The file's name plays no part.

use super::tokens::{is_bare_label, is_libsvm_pair, is_number, is_query_id, split_slot, tokens};
use super::unsupported::unsupported_format;

const LINES_EXAMINED: usize = 50;
/// In order of preference: a comma may also be a decimal mark, and a bar may divide a list.
const DELIMITERS: [u8; 4] = [b'\t', b';', b',', b'|'];

/// How the lines of a text file are divided into values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::data) enum TextFormat {
    Delimited(u8),
    /// Columns that are lined up with runs of spaces.
    Aligned,
    LibSvm,
    /// PaddleRec's `slot:value` pairs.
    Slots,
}

/// The delimiter that a first line such as `sep=;` names for Excel.
pub(super) fn declared_delimiter(start: &[u8]) -> Option<u8> {
    match start.strip_prefix(b"\"").unwrap_or(start) {
        [b's', b'e', b'p', b'=', delimiter, b'\n' | b'"', ..] => {
            Some(*delimiter).filter(|delimiter| *delimiter != b'\n' && delimiter.is_ascii())
        }
        _ => None,
    }
}

impl TextFormat {
    /// Recognises the format from a file's first bytes. The error names a well-known format that is
    /// not supported, and says what to do.
    pub(super) fn recognise(start: &[u8], delimiter: Option<u8>) -> Result<Self, &'static str> {
        // A line that the end of `start` cuts is used only if it is the first, and up to a space.
        let end = memchr::memrchr(b'\n', start).or(memchr::memrchr(b' ', start));
        let lines: Vec<&[u8]> = start[..end.unwrap_or(start.len())]
            .split(|&byte| byte == b'\n')
            .filter(|line| !line.trim_ascii().is_empty())
            .take(LINES_EXAMINED)
            .collect();
        if let Some(advice) = unsupported_format(start, &lines, delimiter) {
            return Err(advice);
        }
        let regular_delimiter = most_regular_delimiter(&lines);
        Ok(match delimiter {
            Some(b' ') if is_aligned(&lines) => Self::Aligned,
            Some(delimiter) => Self::Delimited(delimiter),
            None if parses_as(&lines, regular_delimiter, is_libsvm) => Self::LibSvm,
            None if parses_as(&lines, regular_delimiter, is_slots) => Self::Slots,
            None => Self::Delimited(regular_delimiter.unwrap_or(b',')),
        })
    }
}

/// Whether most lines pass `has_features`, and the first line does not look like a table's header.
fn parses_as(lines: &[&[u8]], delimiter: Option<u8>, has_features: fn(&[u8]) -> bool) -> bool {
    let is_label_alone = |line: &[u8]| is_bare_label(line.trim_ascii());
    let lines: Vec<&[u8]> = (lines.iter().copied())
        .filter(|line| !line.starts_with(b"#") && !is_label_alone(line))
        .collect();
    let has_header = |first: &[u8]| {
        !has_features(first) && delimiter.is_some_and(|delimiter| first.contains(&delimiter))
    };
    lines.iter().filter(|line| has_features(line)).count() * 2 > lines.len()
        && !has_header(lines[0])
}

fn is_libsvm(line: &[u8]) -> bool {
    let mut tokens = tokens([line].into_iter());
    tokens.next().is_some_and(is_bare_label)
        && tokens.all(|token| is_libsvm_pair(token) || is_query_id(token))
}

/// Whether a line is `slot:value` pairs. The label may stand first, without a name.
fn is_slots(line: &[u8]) -> bool {
    let has_bare_label = !line.contains(&b'\t');
    let mut tokens = tokens([line].into_iter()).peekable();
    tokens.next_if(|first| has_bare_label && is_bare_label(first));
    let slots: Option<Vec<_>> = tokens.map(split_slot).collect();
    slots.is_some_and(|slots| {
        slots.iter().any(|(_, value)| is_number(value))
            && !slots.iter().any(|(_, value)| value.iter().any(|byte| b",;|".contains(byte)))
    })
}

/// Whether every line has as many words as the others, with runs of spaces between them.
fn is_aligned(lines: &[&[u8]]) -> bool {
    let words =
        |line: &[u8]| line.split(|&byte| byte == b' ').filter(|word| !word.is_empty()).count();
    let has_run =
        |line: &&[u8]| line.starts_with(b" ") || memchr::memmem::find(line, b"  ").is_some();
    lines.iter().any(has_run) && lines.iter().all(|line| words(line) == words(lines[0]))
}

/// The delimiter that occurs equally often on the most lines.
fn most_regular_delimiter(lines: &[&[u8]]) -> Option<u8> {
    let agreeing_lines = |delimiter: u8| {
        let mut counts: Vec<usize> = lines
            .iter()
            .map(|line| count_outside_quotes(line, delimiter))
            .filter(|&count| count > 0)
            .collect();
        counts.sort_unstable();
        counts.chunk_by(usize::eq).map(<[_]>::len).max()
    };
    DELIMITERS
        .into_iter()
        .rev()
        .filter_map(|delimiter| Some((delimiter, agreeing_lines(delimiter)?)))
        .max_by_key(|&(_, lines)| lines)
        .map(|(delimiter, _)| delimiter)
}

fn count_outside_quotes(line: &[u8], delimiter: u8) -> usize {
    let count = |text: &[u8]| memchr::memchr_iter(delimiter, text).count();
    match delimiter {
        b'\t' => count(line),
        _ => line.split(|&byte| byte == b'"').step_by(2).map(count).sum(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recognise(text: &str) -> TextFormat {
        TextFormat::recognise(text.as_bytes(), None).unwrap()
    }

    #[test]
    fn the_delimiter_is_the_one_that_lines_agree_on() {
        for (text, delimiter) in [
            ("a,b\n1,2\n", b','),
            ("a\tb, c\n1\t2\n", b'\t'),
            ("1,5;x\n2,5;y\n", b';'),
            ("\"a;b\",1\n\"c;d\",2\n", b','),
            ("a|b,1\nc|d,2\n", b','),
        ] {
            assert_eq!(recognise(text), TextFormat::Delimited(delimiter), "{text}");
        }
    }

    #[test]
    fn a_table_that_resembles_another_format_is_a_table() {
        for (text, delimiter) in [
            ("1,2019-11-24 00:01\n0,2019-11-24 00:02\n", b','),
            ("1|2019-11-24 00:01\n0|2019-11-24 00:02\n", b'|'),
            ("1\t12:30\tOslo\n0\t13:45\tRome\n", b'\t'),
            ("label\thour\n1\t12:30\n0\t13:45\n", b'\t'),
            ("1,12:30:45\n0,13:45:00\n", b','),
            ("1,12:30,14:00\n0,9:15,10:00\n", b','),
            ("1|Oslo|New York\n0|Rome|Los Angeles\n", b'|'),
            ("1 | Oslo | 3\n0 | Rome | 4\n", b'|'),
            ("[1],2\n[3],4\n", b','),
            ("1,fe80::1\n0,fe80::2\n", b','),
        ] {
            assert_eq!(recognise(text), TextFormat::Delimited(delimiter), "{text}");
        }
    }

    #[test]
    fn libsvm_and_slots_are_known_by_their_pairs() {
        for text in ["+1 3:1 7:0.5 \n-1 2:1\n", "# a, b\n1\t3:1\n", "1\n0\n1 qid:4 3:1\n"] {
            assert_eq!(recognise(text), TextFormat::LibSvm, "{text}");
        }
        for text in ["click:1 dense_feature:0.3 1:715353\n", "1:7 2:9\n", "1 user:7 item:9\n"] {
            assert_eq!(recognise(text), TextFormat::Slots, "{text}");
        }
    }
}
