//! Host files: a name or an address a line, with or without Open MPI's `slots=N`.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::num::NonZeroUsize;
use std::path::Path;

use outrigger_text::Malformed;
use outrigger_transport::Address;

use super::settings::{HOSTFILE, PORT};
use crate::config::MAX_COUNT;
use crate::failure::Failure;

const MAX_BYTES: u64 = 16 << 20;
/// Open MPI's names for the number of a host's slots.
const SLOTS_KEYS: [&str; 3] = ["slots", "count", "cpu"];
/// Open MPI's names for the limit on a host's slots, which counts if the line has none of `SLOTS_KEYS`.
const MAX_SLOTS_KEYS: [&str; 6] =
    ["max_slots", "slots_max", "max_count", "count_max", "max_cpu", "cpu_max"];
/// Open MPI's other settings, which concern mpirun alone.
const IGNORED_KEYS: [&str; 5] = ["port", "username", "user_name", "sockets", "cores"];

/// A host, and how many trainers it takes.
#[derive(Debug, PartialEq)]
pub struct Host {
    pub name: String,
    pub slots: usize,
}

/// The hosts in the order of their first lines. As in Open MPI, a further line adds slots.
pub fn read(path: &Path) -> Result<Vec<Host>, Failure> {
    let shown = path.display();
    let text = outrigger_text::read(path, MAX_BYTES).map_err(|cause| {
        Failure::usage(match Malformed::cause_of(&cause) {
            Some(bytes) => format!("{shown}:{}: {bytes}; save the file as UTF-8", bytes.line),
            None if cause.kind() == ErrorKind::FileTooLarge => {
                format!("{shown} is over 16 MiB; check {HOSTFILE}")
            }
            None => format!("cannot read {shown}: {cause}; check {HOSTFILE}"),
        })
    })?;
    parse(&text)
        .map_err(|(line, problem)| Failure::usage(format_args!("{shown}:{line}: {problem}")))
}

/// Parses a number of slots or of pservers.
pub fn parse_count(text: &str) -> Result<NonZeroUsize, &'static str> {
    let count = text.parse::<NonZeroUsize>().ok().filter(|count| count.get() <= MAX_COUNT);
    count.ok_or("give a whole number from 1 to 65536")
}

/// Parses a host file. An error holds a line's number and what is wrong with that line.
fn parse(text: &str) -> Result<Vec<Host>, (usize, String)> {
    let (mut hosts, mut indices, mut slots) = (Vec::new(), HashMap::new(), 0);
    let text = without_comments(&text.replace("\r\n", "\n").replace('\r', "\n"));
    for (line, number) in text.lines().zip(1..) {
        let Some(host) = parse_line(line).map_err(|problem| (number, problem))? else { continue };
        slots += host.slots;
        if slots > MAX_COUNT {
            return Err((number, format!("a job has at most {MAX_COUNT} slots")));
        }
        let index = *indices.entry(host.name.clone()).or_insert(hosts.len());
        match hosts.get_mut(index) {
            Some(Host { slots, .. }) => *slots += host.slots,
            None => hosts.push(host),
        }
    }
    if hosts.is_empty() { Err((1, "there is no host; write one a line".into())) } else { Ok(hosts) }
}

/// Removes `#`, `//` and `/* */` comments, as Open MPI does. Lines keep their numbers.
fn without_comments(mut rest: &str) -> String {
    let mut kept = String::new();
    while let Some(character) = rest.chars().next() {
        if let Some(inside) = rest.strip_prefix("/*") {
            let (comment, after) = inside.split_once("*/").unwrap_or((inside, ""));
            kept.push(' ');
            kept.extend(comment.matches('\n'));
            rest = after;
        } else if rest.starts_with('#') || rest.starts_with("//") {
            rest = &rest[rest.find('\n').unwrap_or(rest.len())..];
        } else {
            kept.push(character);
            rest = &rest[character.len_utf8()..];
        }
    }
    kept
}

fn parse_line(line: &str) -> Result<Option<Host>, String> {
    let line = line.replace('=', " = ");
    let words: Vec<_> = line.split_whitespace().collect();
    let Some((first, settings)) = words.split_first() else { return Ok(None) };
    let name = first.rsplit('@').next().unwrap_or(first);
    let address = Address::parse_with_default_port(name, 0).ok();
    let address = address.filter(|address| address.port() == 0).ok_or_else(|| {
        format!("{:?} is no host; write HOST or HOST slots=N, and a port in {PORT}", shorten(first))
    })?;
    let count = |key: &str, value: &str| {
        parse_count(value).map_err(|remedy| format!("for {key}, {remedy}"))
    };
    let (mut slots, mut max_slots) = (None, None);
    for setting in settings.chunks(3) {
        match (&*setting[0].replace('-', "_"), &setting[1..]) {
            (key, ["=", value]) if SLOTS_KEYS.contains(&key) => slots = Some(count(key, value)?),
            (key, ["=", value]) if MAX_SLOTS_KEYS.contains(&key) => {
                max_slots = Some(count(key, value)?)
            }
            (key, ["=", _]) if IGNORED_KEYS.contains(&key) => {}
            _ => {
                let word = shorten(setting[0]);
                return Err(format!(
                    "{word:?} is no setting; write one HOST or HOST slots=N a line"
                ));
            }
        }
    }
    let slots = slots.or(max_slots).map_or(1, NonZeroUsize::get);
    Ok(Some(Host { name: address.host().to_owned(), slots }))
}

fn shorten(word: &str) -> String {
    word.chars().take(60).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_are_read_and_a_repeated_host_gains_slots() {
        let text = "# two\rb slots = 2 max-slots=8\r\n\r\nme@a # here\nb\n::1\n";
        let hosts: Vec<_> =
            parse(text).unwrap().into_iter().map(|host| (host.name, host.slots)).collect();
        assert_eq!(hosts, [("b".into(), 3), ("a".into(), 1), ("::1".into(), 1)]);
    }

    #[test]
    fn open_mpis_other_comments_and_its_limit_on_slots_are_read() {
        let text = "a max_slots=4 // b /*\n/* c #\nd */ e cpu-max=8 count=2 # /*\nf\n";
        let hosts: Vec<_> =
            parse(text).unwrap().into_iter().map(|host| (host.name, host.slots)).collect();
        assert_eq!(hosts, [("a".into(), 4), ("e".into(), 2), ("f".into(), 1)]);
        assert_eq!(parse("/*\n*/\na b").unwrap_err().0, 3);
    }

    #[test]
    fn a_bad_line_is_refused_with_its_number() {
        for (text, line, problem) in [
            ("# none\n", 1, "no host"),
            ("a\nb:4\n", 2, r#""b:4" is no host"#),
            ("a b\n", 1, r#""b" is no setting"#),
            ("a slot=2\n", 1, r#""slot" is no setting"#),
            ("\n\na slots=0\n", 3, "for slots, give a whole number"),
            ("a slots=65536\nb\n", 2, "at most 65536"),
        ] {
            let (found, message) = parse(text).unwrap_err();
            assert!(found == line && message.contains(problem), "{text:?}: {found}: {message}");
        }
    }
}
