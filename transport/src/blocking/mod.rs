//! A client and a server whose calls wait. Each makes progress only while its thread is inside
//! one of its calls.
//!
//! A received message has its whole body in one buffer. The [crate's example](crate) uses both.

mod client;
mod server;

pub use client::Client;
pub use server::Server;

use crate::{BufMut, Disconnect, Message, Pool};

/// The longest body that is accepted, until `set_max_body` says otherwise.
pub const DEFAULT_MAX_BODY: u64 = 1 << 30;

/// Takes one buffer for a body, unless the body is longer than `max_body`.
fn buffers_for(pool: &Pool, body_len: u64, max_body: u64) -> Result<Vec<BufMut>, Disconnect> {
    match usize::try_from(body_len) {
        Ok(len) if body_len <= max_body => Ok(vec![pool.take(len).map_err(std::io::Error::other)?]),
        _ => Err(Disconnect::Protocol(format!(
            "a body of {body_len} bytes is over the limit of {max_body}"
        ))),
    }
}

fn assemble(head: Vec<u8>, buffers: Vec<BufMut>) -> Message {
    Message::new(head, buffers.into_iter().map(BufMut::freeze).collect())
}
