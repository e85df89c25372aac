//! A client and a server whose calls wait. Each works only while its thread is inside a call.
//!
//! A received message has its whole body in one buffer. The [crate's example](crate) uses both.

mod client;
mod server;

pub use client::Client;
pub use server::Server;

use crate::{BufMut, Disconnect, Message, Pool};

/// The longest body that is accepted, until `set_max_body` says otherwise.
pub const DEFAULT_MAX_BODY: u64 = 1 << 30;

fn buffers_for(pool: &Pool, body_len: u64, max_body: u64) -> Result<Vec<BufMut>, Disconnect> {
    let len = usize::try_from(body_len).ok().filter(|_| body_len <= max_body).ok_or_else(|| {
        Disconnect::Protocol(format!("a body of {body_len} bytes is over the limit of {max_body}"))
    })?;
    Ok(vec![pool.take(len).map_err(std::io::Error::other)?])
}

fn assemble(head: Vec<u8>, buffers: Vec<BufMut>) -> Message {
    Message::new(head, buffers.into_iter().map(BufMut::freeze).collect())
}
