//! Reads flags as gflags does: one dash or two, `--noflag`, and its words for yes and no.

use std::any::TypeId;
use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::{Arg, Command};

use super::names::{self, Kind};
use outrigger_cluster::Failure;

/// One use of a flag that the command or Paddle has.
#[derive(Debug)]
pub struct Flag {
    /// With underscores.
    pub name: String,
    /// `true` or `false` for a switch. `None` if the user forgot it.
    pub value: Option<OsString>,
    /// The variable or the file's line. `None` for the command line.
    pub origin: Option<String>,
}

pub enum Word {
    Flag(Flag),
    /// For clap to refuse, or to answer with help.
    Unknown(OsString),
}

/// The flags of one command, and Paddle's.
pub struct Vocabulary<'a>(pub &'a Command);

impl Flag {
    pub fn text(&self) -> Cow<'_, str> {
        self.value.as_deref().unwrap_or_default().to_string_lossy()
    }

    pub fn refuse(&self, problem: impl std::fmt::Display) -> Failure {
        let origin = self.origin.as_ref().map(|origin| format!("{origin}: ")).unwrap_or_default();
        Failure::usage(format_args!("{origin}--{} {problem}", self.name))
    }
}

impl Vocabulary<'_> {
    pub fn command(&self) -> &str {
        self.0.get_name()
    }

    /// The command's own flag of that name.
    pub fn own(&self, name: &str) -> Option<&Arg> {
        self.0.get_arguments().find(|flag| flag.get_long() == Some(name))
    }

    fn kind(&self, name: &str) -> Option<Kind> {
        let own = self.own(name).map(|flag| {
            let most = flag.get_num_args().map_or(1, |range| range.max_values());
            match (most, flag.get_value_parser().type_id() == TypeId::of::<bool>()) {
                (0, _) => Kind::Switch,
                (_, true) => Kind::Choice,
                (1, _) => Kind::Text,
                _ => Kind::List,
            }
        });
        names::kind_in_paddle(name).or(own)
    }

    pub fn read(&self, words: Vec<OsString>) -> Result<Vec<Word>, Failure> {
        let (mut words, mut read) = (words.into_iter().peekable(), Vec::new());
        while let Some(word) = words.next() {
            let Some(mut flag) = self.flag(&word, None)? else {
                read.push(Word::Unknown(word));
                continue;
            };
            let (kind, has_value) = (self.kind(&flag.name), word.as_bytes().contains(&b'='));
            let is_value = |next: &OsString| match kind {
                _ if has_value => false,
                Some(Kind::Text | Kind::Integer) => !next.as_bytes().starts_with(b"--"),
                _ => !next.as_bytes().starts_with(b"-"),
            };
            let mut values = Vec::new();
            while (values.is_empty() || kind == Some(Kind::List))
                && let Some(value) = words.next_if(is_value)
            {
                values.push(value);
            }
            if let (Some(Kind::Switch), [value]) = (kind, &values[..]) {
                let name = &flag.name;
                return Err(flag.refuse(format_args!(
                    "does not take the next word, {value:?}; write --{name}=1 or --{name}=0"
                )));
            }
            let Some(last) = values.pop() else {
                read.push(Word::Flag(flag));
                continue;
            };
            let earlier = values.into_iter().map(|value| (flag.name.clone(), Some(value)));
            read.extend(
                earlier.map(|(name, value)| Word::Flag(Flag { name, value, origin: None })),
            );
            flag.value = Some(last);
            read.push(Word::Flag(self.normalised(flag)?));
        }
        Ok(read)
    }

    /// Reads `--name` or `--name=value`. `None` if it is no flag that is known.
    pub fn flag(&self, word: &OsStr, origin: Option<String>) -> Result<Option<Flag>, Failure> {
        let word = word.as_bytes();
        let Some(word) = word.strip_prefix(b"--").or(word.strip_prefix(b"-")) else {
            return Ok(None);
        };
        let mut parts = word.splitn(2, |&byte| byte == b'=');
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).replace('-', "_");
        let value = parts.next().map(|value| OsStr::from_bytes(value).to_owned());
        let is_yes_or_no =
            |name: &str| matches!(self.kind(name), Some(Kind::Switch | Kind::Choice));
        let (name, value) = match name.strip_prefix("no") {
            _ if is_yes_or_no(&name) => (name, value.or(Some("true".into()))),
            _ if self.kind(&name).is_some() => (name, value),
            Some(name) if is_yes_or_no(name) && value.is_none() => {
                (name.to_owned(), Some("false".into()))
            }
            _ => return Ok(None),
        };
        self.normalised(Flag { name, value, origin }).map(Some)
    }

    fn normalised(&self, flag: Flag) -> Result<Flag, Failure> {
        let text = flag.text().to_ascii_lowercase();
        let value = match (self.kind(&flag.name), text.as_str()) {
            (Some(Kind::Switch | Kind::Choice), "1" | "t" | "true" | "y" | "yes") => "true".into(),
            (Some(Kind::Switch | Kind::Choice), "0" | "f" | "false" | "n" | "no") => "false".into(),
            (Some(Kind::Switch | Kind::Choice), _) => {
                return Err(flag.refuse(format_args!("cannot be {:?}; give 1 or 0", flag.text())));
            }
            (Some(Kind::Integer), text) => {
                match text.strip_prefix("0x").map(|digits| u64::from_str_radix(digits, 16)) {
                    Some(Ok(number)) => number.to_string(),
                    _ => return Ok(flag),
                }
            }
            _ => return Ok(flag),
        };
        Ok(Flag { value: Some(value.into()), ..flag })
    }

    /// `flags` must all be the command's own.
    pub fn for_clap<'a>(&'a self, flags: &'a [Flag]) -> impl Iterator<Item = OsString> + 'a {
        flags.iter().filter_map(|flag| {
            let mut word = OsString::from(format!("--{}", flag.name));
            if !self.own(&flag.name)?.get_action().takes_values() {
                return is_on(flags, &flag.name).then_some(word);
            }
            word.extend(flag.value.iter().flat_map(|value| [OsStr::new("="), value]));
            Some(word)
        })
    }
}

/// The use that wins.
pub fn last<'a>(flags: &'a [Flag], name: &str) -> Option<&'a Flag> {
    flags.iter().rfind(|flag| flag.name == name)
}

pub fn is_on(flags: &[Flag], name: &str) -> bool {
    last(flags, name).is_some_and(|flag| flag.text() == "true")
}
