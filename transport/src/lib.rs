//! Checksummed messages over TCP or RDMA, behind one small API.
//!
//! | Layer | Use it to |
//! |---|---|
//! | [`blocking`] | write a client or a server in twenty lines |
//! | [`Link`], [`Server`], [`Poller`] | serve many peers from one thread, and choose where bodies land |
//! | [`Channel`], [`Listener`], [`Transport`] | add a back end |
//!
//! A [`Message`] is a small head and a body of any number of [`Buf`]s from a [`Pool`]. Messages
//! arrive whole, in order and undamaged, or the connection ends and says why. Nothing is resent,
//! and nothing is encrypted.
//!
//! ```
//! use outrigger_transport::{Message, Options, TransportKind, blocking};
//!
//! # fn main() -> Result<(), outrigger_transport::Error> {
//! let options = Options::new(TransportKind::Tcp.open()?, "echo");
//! let mut server = blocking::Server::bind(&"127.0.0.1:0".parse()?, &options)?;
//! let address = server.address().into();
//! std::thread::spawn(move || {
//!     while let Ok((client, message)) = server.receive() {
//!         let _ = server.send(client, message);
//!     }
//! });
//!
//! let mut client = blocking::Client::connect(&address, &options)?;
//! let body = client.pool().copy(&[1.0f32, 2.0])?;
//! client.send(Message::new(b"ping".to_vec(), vec![body]))?;
//! assert_eq!(client.receive()?.body()[0].as_slice::<f32>(), [1.0, 2.0]);
//! # Ok(())
//! # }
//! ```

mod address;
mod backend;
pub mod blocking;
mod buffer;
mod channel;
mod connection;
mod door;
mod error;
mod event;
mod frame;
mod handshake;
mod in_process;
mod link;
mod lookup;
mod message;
mod options;
mod outage;
mod poller;
mod ports;
#[cfg(feature = "rdma")]
mod rdma;
mod secret;
mod server;
mod source;
mod spin;
mod stream;
mod sync;
mod tcp;

pub use address::Address;
pub use backend::TransportKind;
pub use buffer::{Buf, BufMut, Pool};
pub use channel::{Channel, Full, Listener, QUEUE_BYTES, Readiness, Received, Segments, Transport};
pub use error::{Damage, Disconnect, Error, Severity};
pub use event::{ConnectionId, Event};
#[cfg(fuzzing)]
pub use frame::fuzzing;
pub use in_process::InProcess;
pub use link::Link;
pub use lookup::Lookup;
pub use message::Message;
pub use options::Options;
pub use outage::Outage;
pub use poller::{Poller, Watched};
pub use secret::Secret;
pub use server::Server;
pub use stream::{Stream, StreamChannel};
