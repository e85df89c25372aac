//! Chooses the token of a job that `launch` runs.
//!
//! The user's explicit token comes first. Without one, a job on loopback has the user's default
//! token. Other hosts may not hold that, so a job beyond loopback gets a new token, in a private file
//! in its folder. Nodes that share the folder find the same file. Children get the token in their
//! environment, which only their owner can read.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use outrigger_transport::Secret;

use super::config::LaunchConfig;
use super::plan::Plan;
use super::settings::TOKEN_FILE;
use super::token_file::TokenFile;
use crate::config::{TOKEN_VARIABLE, Token, TokenSource};
use crate::failure::Failure;

const FILE_NAME: &str = "token";

/// The token that a node and its children use.
pub struct JobToken {
    /// `None` only in an insecure job of a user who has no default token.
    token: Option<Token>,
    /// The file that holds the token, if `launch` made it for this job.
    file: Option<TokenFile>,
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
        let file = TokenFile::find_or_create(&path).map_err(|cause| {
            Failure::usage(format_args!(
                "cannot keep the job's token in {path:?}: {cause}; give every node one \
                 {TOKEN_VARIABLE} or {TOKEN_FILE}"
            ))
        })?;
        tracing::info!(
            "the job's token is in {path:?}; nodes that do not share that folder need one \
             {TOKEN_VARIABLE} or {TOKEN_FILE} instead"
        );
        let token = Token { bytes: file.token().into(), source: TokenSource::Explicit };
        Ok(Self { token: Some(token), file: Some(file) })
    }

    pub fn secret(&self) -> Option<Secret> {
        self.token.as_ref().map(Token::secret)
    }

    /// The value of the children's token variable. In an insecure job they have none.
    pub fn for_children(&self) -> Option<OsString> {
        let token = self.token.as_ref().filter(|token| token.is_explicit())?;
        Some(OsString::from_vec(token.bytes.clone()))
    }

    /// The file that holds the token, if `launch` made it for this job.
    pub fn file(&self) -> Option<&TokenFile> {
        self.file.as_ref()
    }
}
