//! Tests the path to a shard, without touching its job.

use outrigger_transport::{Buf, blocking};

use crate::Error;
use crate::wire::{Reply, Request};

/// Sends `body`, of at most 64 MiB, to a shard and gives what comes back. `shard` must have
/// connected to the [`SERVICE`](crate::SERVICE). The shard needs no job, and it answers whatever it is doing.
pub fn echo(shard: &mut blocking::Client, body: Buf) -> Result<Buf, Error> {
    shard.send(Request::Echo(Default::default()).with_body(vec![body]))?;
    let (head, mut body) = shard.receive()?.into_parts();
    match Reply::from_head(&head) {
        Some(Reply::Echoed(_)) => Ok(body.pop().unwrap_or_default()),
        Some(Reply::Refused(failure) | Reply::Aborted(failure)) => Err(failure.into_error()),
        _ => Err(Error::Invalid("the shard did not echo; run one release everywhere".into())),
    }
}
