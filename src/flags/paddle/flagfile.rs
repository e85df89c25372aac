//! Replaces each `--flagfile` with the flags in that file.

use std::io::ErrorKind;

use outrigger_cluster::Failure;
use outrigger_text::Malformed;

use super::gflags::{FlagParser, FlagUse};

/// The most files and flags for one command line. They also stop a file that names itself.
const MAX_FILES: usize = 64;
const MAX_FLAGS: usize = 10_000;
/// The longest file.
const MAX_BYTES: u64 = 1 << 20;

pub fn expand(
    flags: Vec<FlagUse>,
    parser: &FlagParser<'_>,
    notices: &mut Vec<String>,
) -> Result<Vec<FlagUse>, Failure> {
    let mut pending: Vec<_> = flags.into_iter().rev().collect();
    let (mut expanded, mut files, mut read_flags) = (Vec::new(), 0, 0);
    while let Some(flag) = pending.pop() {
        if flag.name != "flagfile" {
            expanded.push(flag);
            continue;
        } else if flag.value.is_none() {
            return Err(flag.refuse("needs the name of a file"));
        }
        for path in flag.text().split(',').rev().filter(|path| !path.is_empty()) {
            let text = read(path).map_err(|cause| flag.refuse(format_args!("{path:?} {cause}")))?;
            let found = parse(path, &text, parser, notices)?;
            files += 1;
            read_flags += found.len();
            if files > MAX_FILES || read_flags > MAX_FLAGS {
                return Err(flag.refuse(format_args!(
                    "passes the limit of {MAX_FILES} files or {MAX_FLAGS} flags; look for a file that names itself"
                )));
            }
            pending.extend(found.into_iter().rev());
        }
    }
    Ok(expanded)
}

fn read(path: &str) -> Result<String, String> {
    match outrigger_text::read(path.as_ref(), MAX_BYTES) {
        Ok(text) if text.contains('\0') => Err("is not text; save it as UTF-8".to_owned()),
        Ok(text) => Ok(text),
        Err(cause) => Err(match Malformed::cause_of(&cause) {
            Some(bytes) => format!("is not text in line {}; save it as UTF-8", bytes.line),
            None if cause.kind() == ErrorKind::FileTooLarge => {
                "is longer than the limit of 1 MiB".to_owned()
            }
            None => format!("cannot be read: {cause}"),
        }),
    }
}

fn parse(
    path: &str,
    text: &str,
    parser: &FlagParser<'_>,
    notices: &mut Vec<String>,
) -> Result<Vec<FlagUse>, Failure> {
    let (mut flags, mut unknown) = (Vec::new(), Vec::new());
    for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).map(str::trim).zip(1..) {
        let place = format!("{path}:{number}");
        if line.is_empty() || line.starts_with('#') {
            continue;
        } else if !line.starts_with('-') {
            let line = format_args!("{place}: the line is no flag; write one --flag=value a line");
            return Err(Failure::usage(line));
        }
        let name_len = line.find(|letter: char| letter == '=' || letter.is_whitespace());
        let (name, rest) = line.split_at(name_len.unwrap_or(line.len()));
        let value = rest.trim_start().strip_prefix('=').unwrap_or(rest).trim_start();
        let word =
            if rest.is_empty() { name.to_owned() } else { format!("{name}={}", unquoted(value)) };
        match parser.flag(word.as_ref(), Some(place))? {
            Some(flag) => flags.push(flag),
            None => unknown.push(format!("{name:.40} in line {number}")),
        }
    }
    // As in gflags, unknown flags are no error, so that pservers and trainers can share a file.
    if !unknown.is_empty() {
        let (command, unknown) = (parser.command(), outrigger_text::units::list(&unknown));
        notices.push(format!("{path}: skipping flags that `{command}` does not have: {unknown}"));
    }
    Ok(flags)
}

/// Removes the quotes that a value copied from a shell script may have.
fn unquoted(value: &str) -> &str {
    let between = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    between('"').or_else(|| between('\'')).unwrap_or(value)
}
