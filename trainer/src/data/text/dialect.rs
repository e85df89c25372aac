//! Tells from a file's first lines how its fields are separated. The file's name plays no part.

use super::pairs::has_features;

const LINES_EXAMINED: usize = 50;
/// In order of preference: a comma may also be a decimal mark, and a bar may divide a list.
const DELIMITERS: [u8; 4] = [b'\t', b';', b',', b'|'];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::data) enum Dialect {
    Table { delimiter: u8 },
    LibSvm,
}

impl Dialect {
    /// What a first line such as `sep=;` tells Excel.
    pub(super) fn declared(start: &[u8]) -> Option<Self> {
        match start.strip_prefix(b"\"").unwrap_or(start) {
            [b's', b'e', b'p', b'=', delimiter, b'\n' | b'"', ..]
                if *delimiter != b'\n' && delimiter.is_ascii() =>
            {
                Some(Self::Table { delimiter: *delimiter })
            }
            _ => None,
        }
    }

    pub(super) fn of(start: &[u8]) -> Self {
        let whole_lines = memchr::memrchr(b'\n', start).map_or(start, |end| &start[..end]);
        let lines: Vec<&[u8]> = whole_lines
            .split(|&byte| byte == b'\n')
            .filter(|line| !line.trim_ascii().is_empty())
            .take(LINES_EXAMINED)
            .collect();
        let delimiter = most_regular_delimiter(&lines);
        let with_features = lines.iter().filter(|line| has_features(line)).count();
        let uncommented = lines.iter().filter(|line| !line.starts_with(b"#")).count();
        if with_features * 2 > uncommented || (with_features > 0 && delimiter.is_none()) {
            Self::LibSvm
        } else {
            Self::Table { delimiter: delimiter.unwrap_or(b',') }
        }
    }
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

    #[test]
    fn the_delimiter_is_the_one_that_lines_agree_on() {
        for (text, delimiter) in [
            ("a,b\n1,2\n", b','),
            ("a\tb, c\n1\t2\n", b'\t'),
            ("1,5;x\n2,5;y\n", b';'),
            ("\"a;b\",1\n\"c;d\",2\n", b','),
            ("a|b,1\nc|d,2\n", b','),
            ("1,2019-11-24 00:01\n0,2019-11-24 00:02\n", b','),
        ] {
            assert_eq!(Dialect::of(text.as_bytes()), Dialect::Table { delimiter }, "{text}");
        }
    }

    #[test]
    fn libsvm_is_known_by_its_pairs() {
        for text in ["+1 3:1 7:0.5 \n-1 2:1\n", "# a, b\n1\t3:1\n", "1\n0\n1 qid:4 3:1\n"] {
            assert_eq!(Dialect::of(text.as_bytes()), Dialect::LibSvm, "{text}");
        }
    }
}
