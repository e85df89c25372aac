//! Looks host names up, and tries again while the name service reports a temporary failure.
//!
//! All nodes of a job start at once, so a name service may well drop a few of their queries.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};
use std::{io, thread};

use outrigger_transport::Address;

use crate::failure::Failure;

/// The limit on the time for which one name is tried.
const MAX_TIMEOUT: Duration = Duration::from_secs(60);
/// The pause before the second attempt. Each further pause is twice as long, up to `MAX_PAUSE`.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// The addresses of a name. Empty if the name is unknown. Fails if the name service gives no answer
/// within `timeout`, or within a minute if that is less.
pub fn resolve(host: &str, timeout: Duration) -> Result<Vec<IpAddr>, Failure> {
    let Ok(address) = Address::parse_with_default_port(host, 0) else { return Ok(Vec::new()) };
    retry(host, timeout.min(MAX_TIMEOUT), || address.resolve())
}

fn retry(
    host: &str,
    timeout: Duration,
    mut look_up: impl FnMut() -> io::Result<Vec<SocketAddr>>,
) -> Result<Vec<IpAddr>, Failure> {
    let (started_at, mut pause) = (Instant::now(), FIRST_PAUSE);
    loop {
        let cause = match look_up() {
            Ok(found) => return Ok(found.iter().map(SocketAddr::ip).collect()),
            Err(cause) if is_temporary(&cause) => cause,
            Err(_) => return Ok(Vec::new()),
        };
        let waited = started_at.elapsed();
        if waited >= timeout {
            return Err(Failure::timeout(format_args!(
                "cannot look up {host} after {waited:.0?}: {cause}; check the name and this host's \
                 name service, or give addresses in place of names"
            )));
        }
        if pause == FIRST_PAUSE {
            tracing::warn!("cannot look up {host}: {cause}; trying again for up to {timeout:.0?}");
        }
        thread::sleep(pause.min(timeout - waited));
        pause = MAX_PAUSE.min(2 * pause);
    }
}

/// Whether `getaddrinfo` has failed with `EAI_AGAIN`. The standard library keeps only the C
/// library's text for that code.
#[allow(unsafe_code)]
fn is_temporary(error: &io::Error) -> bool {
    // SAFETY: `gai_strerror` returns a constant string that ends in a zero byte, for any code.
    let text = unsafe { CStr::from_ptr(libc::gai_strerror(libc::EAI_AGAIN)) };
    error.to_string().ends_with(&*text.to_string_lossy())
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use super::*;

    const TEMPORARY: &str = "Temporary failure in name resolution";

    fn failure(text: &str) -> io::Result<Vec<SocketAddr>> {
        Err(io::Error::other(format!("failed to lookup address information: {text}")))
    }

    #[test]
    fn a_temporary_failure_is_tried_again() {
        let answer = Ok(vec![([127, 0, 0, 7], 0).into()]);
        let mut answers = [failure(TEMPORARY), failure(TEMPORARY), answer].into_iter();
        let found = retry("node7", MAX_TIMEOUT, || answers.next().unwrap());
        assert_eq!(found.unwrap(), [IpAddr::from([127, 0, 0, 7])]);
    }

    #[test]
    fn an_unknown_name_is_asked_for_once() {
        let mut answer = Some(failure("Name or service not known"));
        assert!(retry("node7", MAX_TIMEOUT, || answer.take().unwrap()).unwrap().is_empty());
    }

    #[test]
    fn a_name_service_that_stays_down_gives_status_1_and_names_the_host() {
        let error = retry("node7", FIRST_PAUSE, || failure(TEMPORARY)).unwrap_err();
        assert_eq!(error.status(), 1);
        assert!(error.to_string().starts_with("cannot look up node7 after "), "{error}");
    }
}
