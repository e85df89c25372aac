//! Chooses the token of a job that `launch` runs.
//!
//! The user's explicit token comes first. Without one, a job on loopback has the user's default
//! token. Other hosts may not hold that, so a job beyond loopback gets a new token, in a private file
//! in its folder. Nodes that share the folder find the same file. Children get the token in their
//! environment, which only their owner can read.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use outrigger_transport::Secret;

use super::config::LaunchConfig;
use super::plan::Plan;
use super::settings::TOKEN_FILE;
use crate::config::{TOKEN_VARIABLE, Token, TokenSource};
use crate::failure::Failure;
use crate::files;

const FILE_NAME: &str = "token";

/// The token that a node and its children use.
pub struct JobToken {
    /// `None` only in an insecure job of a user who has no default token.
    token: Option<Token>,
    /// The file that holds the token, if `launch` made it for this job.
    file: Option<PathBuf>,
}

impl JobToken {
    pub fn find(config: &LaunchConfig, plan: &Plan) -> Result<Self, Failure> {
        if let Some(token) = config.listener.connection.explicit_token()? {
            if token.bytes.contains(&0) {
                return Err(Failure::usage(
                    "the token holds a zero byte, which no variable can; write it in hexadecimal",
                ));
            }
            return Ok(Self { token: Some(token), file: None });
        }
        if config.listener.insecure {
            return Ok(Self { token: Token::user_default().ok(), file: None });
        }
        if plan.stays_on_loopback {
            return Ok(Self { token: Some(Token::user_default_as_explicit()?), file: None });
        }
        let path = config.save_dir.join(FILE_NAME);
        let token = find_or_create(&path).map_err(|cause| {
            Failure::usage(format_args!(
                "cannot keep the job's token in {path:?}: {cause}; give every node one \
                 {TOKEN_VARIABLE} or {TOKEN_FILE}"
            ))
        })?;
        tracing::info!(
            "the job's token is in {path:?}; nodes that do not share that folder need one \
             {TOKEN_VARIABLE} or {TOKEN_FILE} instead"
        );
        let token = Token { bytes: token.into_bytes(), source: TokenSource::Explicit };
        Ok(Self { token: Some(token), file: Some(path) })
    }

    pub fn secret(&self) -> Option<Secret> {
        self.token.as_ref().map(Token::secret)
    }

    /// The value of the children's token variable. In an insecure job they have none.
    pub fn for_children(&self) -> Option<OsString> {
        let token = self.token.as_ref().filter(|token| token.is_explicit())?;
        Some(OsString::from_vec(token.bytes.clone()))
    }

    /// Removes a token that `launch` made, so that it is not copied along with the finished model.
    pub fn remove_file(&self) {
        if let Some(path) = &self.file {
            let _ = fs::remove_file(path);
        }
    }
}

/// Reads the token at `path`, after creating it if necessary. All nodes get the same token.
fn find_or_create(path: &Path) -> io::Result<String> {
    let parent = path.parent().unwrap_or(Path::new("."));
    outrigger_disk::create_folder(parent)?;
    let draft = tempfile::Builder::new().prefix(".token-").tempfile_in(parent)?;
    // A file server may record another owner than this process's user id.
    let owner = draft.as_file().metadata()?.uid();
    files::publish_new_token(draft, path)?;
    let found = fs::symlink_metadata(path)?;
    if !found.is_file() || found.uid() != owner || found.mode() & 0o077 != 0 {
        return Err(io::Error::other("it is not a file that only this user can read"));
    }
    let text = io::read_to_string(File::open(path)?.take(100))?;
    match text.trim() {
        token if blake3::Hash::from_hex(token).is_ok() => Ok(token.to_owned()),
        _ => Err(io::Error::other("it holds something else")),
    }
}
