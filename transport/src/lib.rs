#![doc = include_str!("../README.md")]
//!
//! ## Where to start
//!
//! | Layer | Use it to |
//! |---|---|
//! | [`blocking`] | write a client or a server in twenty lines |
//! | [`Link`], [`Server`], [`Poller`] | serve many peers from one thread, and choose the buffers that receive each body |
//! | [`Channel`], [`Listener`], [`Transport`] | add a back end |
//!
//! All layers take [`Options`], and carry [`Message`]s whose bodies are [`Buf`]s from a [`Pool`].

#![warn(missing_debug_implementations)]

mod accept_limiter;
mod address;
mod backend;
mod bit_flipper;
pub mod blocking;
mod buffer;
mod channel;
mod connection;
mod error;
mod event;
mod frame;
mod handshake;
mod in_process;
mod link;
mod listener_set;
mod lookup;
mod message;
mod options;
mod outage;
mod poller;
#[cfg(feature = "rdma")]
mod rdma;
mod rdma_settings;
mod secret;
mod server;
mod setting;
mod shm;
mod source;
mod spin;
mod stream;
mod sync;
mod tcp;
mod transport_settings;
mod yield_detector;

pub use address::Address;
pub use backend::TransportKind;
pub use bit_flipper::BitFlipper;
pub use buffer::{Buf, BufMut, Pool};
pub use channel::{Channel, Full, Listener, QUEUE_BYTES, Readiness, Received, Segments, Transport};
pub use error::{Damage, Disconnect, Error, Severity};
pub use event::{ConnectionId, Event};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use frame::fuzzing;
pub use in_process::InProcess;
pub use link::Link;
pub use lookup::Lookup;
pub use message::Message;
/// The event loop whose types this API takes.
pub use mio;
pub use options::Options;
pub use outage::Outage;
pub use poller::{Poller, Watched};
pub use rdma_settings::{RdmaDevice, RdmaSettings};
pub use secret::Secret;
pub use server::Server;
pub use setting::Setting;
#[cfg(fuzzing)]
#[doc(hidden)]
pub use shm::fuzzing::shared_memory;
pub use stream::{Stream, StreamChannel};
pub use transport_settings::{Encrypt, TransportSettings};

#[cfg(test)]
#[test]
fn the_readme_shows_the_echo_example_as_it_is() {
    let (_header, program) = include_str!("../examples/echo.rs").split_once("\n\n").unwrap();
    assert!(include_str!("../README.md").contains(&format!("```rust\n{program}```")));
}
