//! Reads flags as gflags does: one dash or two, `--noflag`, and its words for yes and no.

use std::any::TypeId;
use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::{Arg, Command};
use outrigger_cluster::Failure;

use super::names::{self, ValueKind};

/// One use of a flag that the command or Paddle has.
#[derive(Debug)]
pub struct FlagUse {
    /// The flag's name, with underscores.
    pub name: String,
    /// `true` or `false` for a switch. `None` if the user forgot it.
    pub value: Option<OsString>,
    /// The variable or the flag file's line that the flag came from. `None` for the command line.
    pub origin: Option<String>,
}

/// A parsed part of the command line.
pub enum Word {
    Flag(FlagUse),
    /// A word that is passed on, for clap to refuse or to answer with help.
    Unknown(OsString),
}

/// Parses the flags of one command, together with all of Paddle's.
pub struct FlagParser<'a>(pub &'a Command);

impl FlagUse {
    pub fn text(&self) -> Cow<'_, str> {
        self.value.as_deref().unwrap_or_default().to_string_lossy()
    }

    pub fn refuse(&self, problem: impl std::fmt::Display) -> Failure {
        let origin = self.origin.as_ref().map(|origin| format!("{origin}: ")).unwrap_or_default();
        Failure::usage(format_args!("{origin}--{} {problem}", self.name))
    }
}

impl FlagParser<'_> {
    pub fn command(&self) -> &str {
        self.0.get_name()
    }

    /// The command's own flag of that name.
    pub fn own_flag(&self, name: &str) -> Option<&Arg> {
        self.0.get_arguments().find(|flag| flag.get_long() == Some(name))
    }

    /// The kind of value that the flag `name` takes, or `None` if neither Paddle nor the command
    /// has it.
    fn kind(&self, name: &str) -> Option<ValueKind> {
        let own = self.own_flag(name).map(|flag| {
            let max_values = flag.get_num_args().map_or(1, |range| range.max_values());
            match (max_values, flag.get_value_parser().type_id() == TypeId::of::<bool>()) {
                (0, _) => ValueKind::Switch,
                (_, true) => ValueKind::Boolean,
                (1, _) => ValueKind::Text,
                _ => ValueKind::List,
            }
        });
        names::kind_in_paddle(name).or(own)
    }

    /// Groups the command line's words into flags with their values.
    pub fn read(&self, words: Vec<OsString>) -> Result<Vec<Word>, Failure> {
        let (mut words, mut read) = (words.into_iter().peekable(), Vec::new());
        while let Some(word) = words.next() {
            let Some(mut flag) = self.flag(&word, None)? else {
                read.push(Word::Unknown(word));
                continue;
            };
            let (kind, has_value) = (self.kind(&flag.name), word.as_bytes().contains(&b'='));
            // A text or a number may begin with one dash.
            let is_scalar = matches!(kind, Some(ValueKind::Text | ValueKind::Integer));
            let flag_prefix: &[u8] = if is_scalar { b"--" } else { b"-" };
            let is_value =
                |next: &OsString| !has_value && !next.as_bytes().starts_with(flag_prefix);
            let mut values = Vec::new();
            while (values.is_empty() || kind == Some(ValueKind::List))
                && let Some(value) = words.next_if(is_value)
            {
                values.push(value);
            }
            if let (Some(ValueKind::Switch), [value]) = (kind, &values[..]) {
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
                earlier.map(|(name, value)| Word::Flag(FlagUse { name, value, origin: None })),
            );
            flag.value = Some(last);
            read.push(Word::Flag(self.normalised(flag)?));
        }
        Ok(read)
    }

    /// Reads `--name` or `--name=value`. `None` if it is no flag that is known.
    pub fn flag(&self, word: &OsStr, origin: Option<String>) -> Result<Option<FlagUse>, Failure> {
        let word = word.as_bytes();
        let Some(word) = word.strip_prefix(b"--").or(word.strip_prefix(b"-")) else {
            return Ok(None);
        };
        let mut parts = word.splitn(2, |&byte| byte == b'=');
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default()).replace('-', "_");
        let value = parts.next().map(|value| OsStr::from_bytes(value).to_owned());
        let is_yes_or_no =
            |name: &str| matches!(self.kind(name), Some(ValueKind::Switch | ValueKind::Boolean));
        let (name, value) = if is_yes_or_no(&name) {
            (name, value.or(Some("true".into())))
        } else if self.kind(&name).is_some() {
            (name, value)
        } else if let Some(negated) = name.strip_prefix("no")
            && is_yes_or_no(negated)
            && value.is_none()
        {
            (negated.to_owned(), Some("false".into()))
        } else {
            return Ok(None);
        };
        self.normalised(FlagUse { name, value, origin }).map(Some)
    }

    /// Rewrites a boolean value as `true` or `false`, and a hexadecimal integer in decimal.
    fn normalised(&self, flag: FlagUse) -> Result<FlagUse, Failure> {
        let text = flag.text().to_ascii_lowercase();
        let value = match (self.kind(&flag.name), text.as_str()) {
            (Some(ValueKind::Switch | ValueKind::Boolean), "1" | "t" | "true" | "y" | "yes") => {
                "true".into()
            }
            (Some(ValueKind::Switch | ValueKind::Boolean), "0" | "f" | "false" | "n" | "no") => {
                "false".into()
            }
            (Some(ValueKind::Switch | ValueKind::Boolean), _) => {
                return Err(flag.refuse(format_args!("cannot be {:?}; give 1 or 0", flag.text())));
            }
            (Some(ValueKind::Integer), text) => {
                match text.strip_prefix("0x").map(|digits| u64::from_str_radix(digits, 16)) {
                    Some(Ok(number)) => number.to_string(),
                    _ => return Ok(flag),
                }
            }
            _ => return Ok(flag),
        };
        Ok(FlagUse { value: Some(value.into()), ..flag })
    }

    /// Spells `flags` for clap. They must all be the command's own.
    pub fn for_clap<'a>(&'a self, flags: &'a [FlagUse]) -> impl Iterator<Item = OsString> + 'a {
        flags.iter().filter_map(|flag| {
            let mut word = OsString::from(format!("--{}", flag.name));
            if !self.own_flag(&flag.name)?.get_action().takes_values() {
                return is_on(flags, &flag.name).then_some(word);
            }
            word.extend(flag.value.iter().flat_map(|value| [OsStr::new("="), value]));
            Some(word)
        })
    }
}

/// The last use of the flag `name`, which is the one that counts.
pub fn last<'a>(flags: &'a [FlagUse], name: &str) -> Option<&'a FlagUse> {
    flags.iter().rfind(|flag| flag.name == name)
}

/// Whether the last use of the switch `name` turns it on.
pub fn is_on(flags: &[FlagUse], name: &str) -> bool {
    last(flags, name).is_some_and(|flag| flag.text() == "true")
}
