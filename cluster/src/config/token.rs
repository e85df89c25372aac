//! Finds the token that a process proves to its peers.

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use outrigger_transport::{Secret, Setting};

use super::default_token;
use crate::Failure;

/// The token is never a flag's value, since every user of a host can read command lines.
pub const TOKEN_VARIABLE: &str = "OUTRIGGER_TOKEN";
const TOKEN_FILE: Setting = Setting("token_file");
const MAX_TOKEN_BYTES: usize = 4096;

/// The bytes that all processes of a job share, and where this process found them.
#[derive(Clone)]
pub struct Token {
    pub bytes: Vec<u8>,
    pub source: TokenSource,
}

/// Where a [`Token`] came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenSource {
    /// The user gave it, in a file or in [`TOKEN_VARIABLE`], and can give it to other hosts too.
    Explicit,
    /// This Unix user's default token, from this file. Other hosts may not hold it. A child
    /// process finds it by itself: in [`TOKEN_VARIABLE`] it would count as explicit.
    Default(PathBuf),
}

impl Token {
    /// The explicit token if there is one, and otherwise the user's default token.
    pub fn find(file: Option<&Path>) -> Result<Self, Failure> {
        match Self::explicit(file)? {
            Some(token) => Ok(token),
            None => Self::user_default(),
        }
    }

    /// The token in `file`, or else in the environment.
    pub fn explicit(file: Option<&Path>) -> Result<Option<Self>, Failure> {
        let bytes = match (file, env::var_os(TOKEN_VARIABLE)) {
            (Some(path), _) => trimmed(&read(path)?, &path.display().to_string())?,
            (None, Some(value)) => trimmed(value.as_encoded_bytes(), TOKEN_VARIABLE)?,
            (None, None) => return Ok(None),
        };
        Ok(Some(Self { bytes, source: TokenSource::Explicit }))
    }

    /// This Unix user's default token, which the first call makes.
    pub fn user_default() -> Result<Self, Failure> {
        let (token, path) = default_token::find_or_create().map_err(|problem| {
            Failure::usage(format_args!("{problem}, or give {TOKEN_VARIABLE} or {TOKEN_FILE}"))
        })?;
        Ok(Self { bytes: token.into_bytes(), source: TokenSource::Default(path) })
    }

    /// The user's default token, for processes whose listeners are all their own. It counts as
    /// explicit, so they refuse a listener that does not prove it, such as another user's open one.
    pub fn user_default_as_explicit() -> Result<Self, Failure> {
        Ok(Self { source: TokenSource::Explicit, ..Self::user_default()? })
    }

    pub fn is_explicit(&self) -> bool {
        self.source == TokenSource::Explicit
    }

    /// The token as the transport takes it.
    pub fn secret(&self) -> Secret {
        match self.source {
            TokenSource::Explicit => Secret::new(&self.bytes),
            TokenSource::Default(_) => Secret::by_default(&self.bytes),
        }
    }
}

/// Reads one byte more than a token may have, so that a longer one is noticed.
fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    let mut token = Vec::new();
    let limit = MAX_TOKEN_BYTES as u64 + 1;
    match File::open(path).and_then(|file| file.take(limit).read_to_end(&mut token)) {
        Ok(_) => Ok(token),
        Err(cause) => Err(Failure::usage(format_args!(
            "cannot read {}: {cause}; check {TOKEN_FILE}",
            path.display()
        ))),
    }
}

/// Drops the space around a token, so that a file and `$(cat file)` agree.
fn trimmed(token: &[u8], source: &str) -> Result<Vec<u8>, Failure> {
    let problem = if token.len() > MAX_TOKEN_BYTES {
        format!("is longer than {MAX_TOKEN_BYTES} bytes")
    } else if token.trim_ascii().is_empty() {
        "is empty".to_owned()
    } else {
        return Ok(token.trim_ascii().to_vec());
    };
    Err(Failure::usage(format_args!(
        "the token in {source} {problem}; make one with `outrigger token`"
    )))
}
