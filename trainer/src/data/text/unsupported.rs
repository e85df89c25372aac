//! Recognises well-known text formats that are not supported. Each would otherwise pass for a
//! table, and give a wrong model.

use serde::de::IgnoredAny;

use super::tokens::{is_libsvm_pair, is_number, split_pair};
use crate::data::value::number::is_integer;

/// Tests whether one line is in a certain format.
type IsFormat = fn(&[u8]) -> bool;

/// The formats that can be recognised from a single line, each with advice on converting it.
const LINE_FORMATS: [(IsFormat, &str); 7] = [
    (
        is_libffm,
        "this is libffm's format, field:index:value; write it as LibSVM, index:value, or as a table",
    ),
    (is_libsvm_with_commas, "this is LibSVM with commas; put spaces between the pairs"),
    (is_multi_label, "this is multi-label LibSVM; give each line one label"),
    (
        is_fasttext,
        "this is fastText's format; write a table with a column for the label and one for the text",
    ),
    (
        is_movielens,
        "this is MovieLens's format, with :: between the fields; put tabs there, and add a header",
    ),
    (
        is_vowpal_wabbit,
        "this is Vowpal Wabbit's format; write it as a table, as LibSVM or as slot:value pairs",
    ),
    (
        is_multi_slot,
        "this is Paddle's MultiSlot format, with a count before each slot's values; write slot:value pairs",
    ),
];

/// If the file is in an unsupported format, returns advice for the user. `lines` are the first
/// lines of `start`.
pub(super) fn unsupported_format(
    start: &[u8],
    lines: &[&[u8]],
    delimiter: Option<u8>,
) -> Option<&'static str> {
    let first = lines.first()?.trim_ascii();
    let begins = |line: &[u8], word: &str| {
        line.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word.as_bytes()))
    };
    let any_begins = |word: &str| lines.iter().any(|line| begins(line, word));
    let is_horizontal_rule =
        |line: &&[u8]| line.len() > 4 && line.iter().all(|byte| b"-|+: ".contains(byte));
    if is_json(start) {
        Some("this is JSON; save it as Parquet or CSV")
    } else if any_begins("@relation") && any_begins("@attribute") {
        Some("this is Weka's ARFF; save it as CSV, with the attributes' names as the header")
    } else if begins(first, "%%MatrixMarket") {
        Some("this is a Matrix Market file; write it as LibSVM")
    } else if ["<?xml", "<!doctype html", "<html"].iter().any(|tag| begins(first, tag)) {
        Some("this is XML or HTML; if it was downloaded, check that it is not an error page")
    } else if begins(first, "version https://git-lfs.") {
        Some("this is a Git LFS pointer; fetch the data with `git lfs pull`")
    } else if lines.iter().take(3).any(|line| line.contains(&b'|') || line.contains(&b'+'))
        && lines
            .iter()
            .take(2)
            .any(|line| is_horizontal_rule(line) && line.windows(3).any(|run| run == b"---"))
    {
        Some("this is a table drawn in Markdown or by a database's shell; export it as CSV")
    } else if delimiter.is_some_and(|delimiter| !b" ,".contains(&delimiter)) {
        // None of the remaining formats is written with this delimiter alone.
        None
    } else {
        // The first line must parse too, since a table's header does not.
        let fits = |is_format: fn(&[u8]) -> bool| {
            is_format(first)
                && lines.iter().filter(|line| is_format(line)).count() * 10 > lines.len() * 9
        };
        LINE_FORMATS.iter().find(|(is_format, _)| fits(*is_format)).map(|(_, advice)| *advice)
    }
}

/// Whether the text is one JSON document, or one on each line. The last document may be cut short.
fn is_json(start: &[u8]) -> bool {
    let mut documents = serde_json::Deserializer::from_slice(start).into_iter::<IgnoredAny>();
    matches!(start.trim_ascii(), [b'{' | b'[', ..])
        && documents.find_map(Result::err).is_none_or(|error| error.is_eof())
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// Whether a token is a time of day, such as `9:15` or `12:30:45`.
fn is_time_of_day(token: &[u8]) -> bool {
    let mut parts = token.split(|&byte| byte == b':');
    parts.next().is_some_and(|hours| hours.len() <= 2) && parts.all(|part| part.len() == 2)
}

/// Whether a line is an optional label and then tokens that pass `is_feature`, with spaces or
/// commas between them.
fn has_features(line: &[u8], is_feature: fn(&[u8]) -> bool) -> bool {
    let tokens = words(line).flat_map(|word| word.split(|&byte| byte == b','));
    let mut tokens = tokens.filter(|token| !token.is_empty()).peekable();
    tokens.next_if(|first| is_number(first));
    tokens.clone().all(is_feature) && !tokens.all(is_time_of_day)
}

fn is_libffm(line: &[u8]) -> bool {
    has_features(line, |token| {
        split_pair(token).is_some_and(|(field, pair)| is_integer(field) && is_libsvm_pair(pair))
    })
}

fn is_libsvm_with_commas(line: &[u8]) -> bool {
    line.iter().filter(|&&byte| byte == b',').count() > 1 && has_features(line, is_libsvm_pair)
}

fn is_multi_label(line: &[u8]) -> bool {
    let mut words = words(line);
    let labels = words.next().unwrap_or_default();
    labels.contains(&b',')
        && labels.split(|&byte| byte == b',').all(is_integer)
        && words.clone().all(is_libsvm_pair)
        && !words.all(is_time_of_day)
}

fn is_fasttext(line: &[u8]) -> bool {
    line.starts_with(b"__label__") && line.contains(&b' ')
}

fn is_movielens(line: &[u8]) -> bool {
    let digits = line.iter().take_while(|byte| byte.is_ascii_digit()).count();
    digits > 0
        && line[digits..].starts_with(b"::")
        && memchr::memmem::find_iter(line, b"::").count() > 1
}

/// `label [weight] [tag]|namespace feature[:value] …`. A table with bars has no such features.
fn is_vowpal_wabbit(line: &[u8]) -> bool {
    let mut sections = line.split(|&byte| byte == b'|');
    let (head, namespaces) = (sections.next().unwrap_or_default(), sections.collect::<Vec<_>>());
    let has_value = |word: &[u8]| {
        split_pair(word).is_some_and(|(_, value)| is_number(value)) && !is_time_of_day(word)
    };
    let is_labelled = words(head).next().is_none_or(is_number) && words(head).count() <= 4;
    let is_spaced = head.is_empty() || head.iter().any(u8::is_ascii_whitespace);
    let has_features = |section: &&[u8]| words(section).count() > 1;
    is_labelled
        && !namespaces.is_empty()
        && (namespaces.iter().any(|section| words(section).any(has_value))
            || (is_spaced && namespaces.iter().all(has_features)))
}

/// Whether a line has three slots or more, each a count and then that many numbers.
fn is_multi_slot(line: &[u8]) -> bool {
    let (mut words, mut slots) = (words(line), 0);
    while let Some(count) = words.next() {
        let Ok(count @ 1..) = String::from_utf8_lossy(count).parse::<usize>() else {
            return false;
        };
        if words.by_ref().take(count).filter(|word| is_number(word)).count() < count {
            return false;
        }
        slots += 1;
    }
    slots >= 3
}

#[cfg(test)]
mod tests {
    use crate::data::text::TextFormat;

    #[test]
    fn a_well_known_format_is_refused_by_its_name() {
        for (text, name) in [
            ("1 0:0:0.5 1:7:1\n0 0:0:1.5 1:9:1\n", "libffm"),
            ("1,0:0:0.5,1:7:1\n0,0:0:1.5,1:9:1\n", "libffm"),
            ("1,3:0.5,7:1\n0,2:1,9:1\n", "LibSVM with commas"),
            ("1,4 3:0.5 7:1\n0,2 2:1\n", "multi-label"),
            ("1 |user u7 age:0.3 |item i9\n-1 |user u2 |item i4\n", "Vowpal Wabbit"),
            ("1 | price:0.2 size:3\n0 | price:1\n", "Vowpal Wabbit"),
            ("1 2.0 'tag|a x y\n0 1.0 'tag|a z\n", "Vowpal Wabbit"),
            ("1 1 2 0.5 0.25 1 715353\n1 0 2 0.1 0.75 2 9 8\n", "MultiSlot"),
            ("__label__good a fine, long film\n", "fastText"),
            ("1::1193::5::978300760\n1::661::3::978302109\n", "MovieLens"),
            ("{\"a\": 1, \"label\": 0}\n{\"a\": 2, \"label\": 1}\n", "JSON"),
            ("[\n {\"a\": 1,\n  \"label\": 0},\n", "JSON"),
            ("% note\n@RELATION r\n@ATTRIBUTE a NUMERIC\n@DATA\n1,2\n", "ARFF"),
            ("| a | label |\n|---|---|\n| 1 | 0 |\n", "Markdown"),
        ] {
            for delimiter in [None, Some(b' ')] {
                let advice = TextFormat::recognise(text.as_bytes(), delimiter).unwrap_err();
                assert!(advice.contains(name), "{text}: {advice}");
            }
        }
    }
}
