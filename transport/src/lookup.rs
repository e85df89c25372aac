//! Looks names up without blocking the caller.

use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::{io, thread};

use crate::Address;
use crate::sync::lock;

type Question = (Address, Sender<Answer>);
type Answer = io::Result<Vec<SocketAddr>>;

/// A name being looked up.
#[derive(Debug)]
pub struct Lookup(Receiver<Answer>);

impl Lookup {
    /// A lookup that already has its answer.
    pub fn ready(answer: io::Result<Vec<SocketAddr>>) -> Self {
        let (sender, receiver) = mpsc::channel();
        let _ = sender.send(answer);
        Self(receiver)
    }

    /// Asks the system. It can block for seconds, so one thread does it for the whole process.
    pub(crate) fn system(address: &Address) -> Self {
        static RESOLVER: Mutex<Option<Sender<Question>>> = Mutex::new(None);

        if let Ok(ip) = address.host().parse::<IpAddr>() {
            return Self::ready(Ok(vec![SocketAddr::new(ip, address.port())]));
        }
        let mut resolver = lock(&RESOLVER);
        if resolver.is_none() {
            let (sender, questions) = mpsc::channel::<Question>();
            let serve = move || {
                for (address, reply) in questions {
                    let _ = reply.send(address.resolve());
                }
            };
            match thread::Builder::new().name("resolver".into()).spawn(serve) {
                Ok(_) => *resolver = Some(sender),
                Err(error) => return Self::ready(Err(error)),
            }
        }
        let (reply, answer) = mpsc::channel();
        let _ = resolver.as_ref().map(|resolver| resolver.send((address.clone(), reply)));
        Self(answer)
    }

    pub(crate) fn poll(&self) -> Option<Answer> {
        match self.0.try_recv() {
            Ok(answer) => Some(answer),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => Some(Err(io::Error::other("the resolver stopped"))),
        }
    }
}
