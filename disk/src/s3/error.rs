//! Turns a failed request into an `io::Error` of one line, whose kind says whether to try again.
//!
//! The body of a refusal may repeat the key's id and the session token, so only its code is shown.

use std::io::{self, ErrorKind};
use std::iter;

use object_store::Error;

/// How `object_store` words a response with an error status. It keeps the typed error private.
const STATUS_PREFIX: &str = "Server returned non-2xx status code: ";
/// How `object_store` words an error in the body of a successful response.
const BODY_PREFIX: &str = "Server returned error response: ";
/// How `object_store` words a redirect to a bucket's region.
const REDIRECT_PREFIX: &str = "Received redirect without LOCATION";

/// The store's answer to a request that it did not carry out.
struct Refusal {
    /// The HTTP status.
    status: u16,
    /// S3's name for the error, such as `NoSuchKey`. It is empty if the body has none.
    code: String,
}

impl Refusal {
    fn of(error: &Error) -> Option<Self> {
        causes(error).map(ToString::to_string).find_map(|text| {
            let status = match text.strip_prefix(STATUS_PREFIX) {
                Some(rest) => rest.get(..3)?.parse().ok()?,
                None if text.starts_with(BODY_PREFIX) => 200,
                None if text.starts_with(REDIRECT_PREFIX) => 301,
                None => return None,
            };
            let code = text.split_once("<Code>").map_or("", |(_, rest)| rest);
            let code = code.chars().take_while(char::is_ascii_alphanumeric).take(64).collect();
            Some(Self { status, code })
        })
    }

    /// The error, if only the user can remove its cause.
    fn permanent(&self, store: &str) -> Option<io::Error> {
        Some(match (self.status, self.code.as_str()) {
            (_, "NoSuchBucket" | "InvalidBucketName") => {
                invalid(format!("{store} has no such bucket; create it, or check the URL"))
            }
            (301, _)
            | (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException") => {
                invalid(format!("{store} has the bucket in another region; check AWS_REGION"))
            }
            (501, _) => no_conditional_writes(),
            // A process that was paused after it had signed a request gets this too.
            (_, "RequestTimeTooSkewed") => return None,
            (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken" | "InvalidTokenId") => {
                let message = format!(
                    "{store} refused the keys ({self}); check AWS_ACCESS_KEY_ID and \
                     AWS_SECRET_ACCESS_KEY, and what the keys are allowed to do"
                );
                io::Error::new(ErrorKind::PermissionDenied, message)
            }
            _ => return None,
        })
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.code.as_str() {
            "" => write!(f, "HTTP status {}", self.status),
            code => write!(f, "HTTP status {}, {code}", self.status),
        }
    }
}

/// Describes the failure of a request to `store`. A client that `has_keys` asks nobody else.
pub fn describe(error: &Error, store: &str, has_keys: bool) -> io::Error {
    let note = if has_keys {
        ""
    } else {
        "; AWS_ACCESS_KEY_ID is not set, so keys come from the host's role"
    };
    let Some(refusal) = Refusal::of(error) else {
        if matches!(error, Error::NotImplemented { .. }) {
            return no_conditional_writes();
        }
        let cause = causes(error).last().map(ToString::to_string).unwrap_or_default();
        let cause = cause.lines().next().unwrap_or_default();
        return io::Error::other(format!("a request to {store} failed: {cause}{note}"));
    };
    // The failure to get keys is `Generic`, so a 404 or 403 from that service is not the store's.
    let may_be_about_keys = !has_keys && matches!(error, Error::Generic { .. });
    if let Some(permanent) = refusal.permanent(store)
        && !(may_be_about_keys && refusal.code.is_empty() && refusal.status != 301)
    {
        return permanent;
    }
    match error {
        Error::NotFound { .. } if refusal.code != "NoSuchUpload" => {
            io::Error::new(ErrorKind::NotFound, format!("{store} has no such object"))
        }
        Error::Precondition { .. } => {
            io::Error::new(ErrorKind::NotFound, "the object was replaced while it was being read")
        }
        _ => io::Error::other(format!("a request to {store} failed ({refusal}){note}")),
    }
}

pub fn is_permanent(error: &Error) -> bool {
    Refusal::of(error).and_then(|refusal| refusal.permanent("")).is_some()
}

/// Whether a request got no answer, as when its connection broke.
pub fn is_unanswered(error: &Error) -> bool {
    matches!(error, Error::Generic { .. }) && Refusal::of(error).is_none()
}

/// Whether a read failed because it starts at or past the object's end.
pub fn is_past_the_end(error: &Error) -> bool {
    Refusal::of(error).is_some_and(|refusal| refusal.status == 416)
}

pub fn no_conditional_writes() -> io::Error {
    invalid(
        "the store has no conditional writes, which keep two jobs from sharing a prefix; use a \
         store that honours If-Match and If-None-Match",
    )
}

pub fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message.into())
}

/// The error itself, and then each cause down to the first.
fn causes(error: &Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    iter::successors(Some(error as &(dyn std::error::Error + 'static)), |error| error.source())
}
