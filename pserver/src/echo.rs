//! Tests the path to a shard, without touching its job.

use outrigger_transport::{Buf, blocking};

use crate::Error;
use crate::wire::{Answer, Ask};

/// Sends `body`, of at most 64 MiB, to a shard and gives what comes back. `shard` must have
/// connected to the [`SERVICE`](crate::SERVICE). The shard needs no job, and answers whatever it is doing.
pub fn echo(shard: &mut blocking::Client, body: Buf) -> Result<Buf, Error> {
    shard.send(Ask::Echo(Default::default()).with_body(vec![body]))?;
    let (head, mut body) = shard.receive()?.into_parts();
    match Answer::from_head(&head) {
        Some(Answer::Echoed(_)) => Ok(body.pop().unwrap_or_default()),
        Some(Answer::Refused(failure) | Answer::Aborted(failure)) => Err(failure.into_error()),
        _ => Err(Error::Invalid("the shard did not echo; run one release everywhere".into())),
    }
}
