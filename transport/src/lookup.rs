//! Looks names up without blocking the caller.

use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::{io, process, thread};

use crate::Address;
use crate::sync::lock;

type Question = (Address, Sender<Answer>);
type Answer = io::Result<Vec<SocketAddr>>;

/// With the process that started its thread, which a forked child does not inherit.
static RESOLVER: Mutex<Option<(u32, Sender<Question>)>> = Mutex::new(None);

/// A name being looked up, from [`Transport::resolve`](crate::Transport::resolve).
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
        if let Ok(ip) = address.host().parse::<IpAddr>() {
            return Self::ready(Ok(vec![SocketAddr::new(ip, address.port())]));
        }
        let mut resolver = lock(&RESOLVER);
        if resolver.as_ref().is_none_or(|(owner, _)| *owner != process::id()) {
            let (sender, questions) = mpsc::channel::<Question>();
            let serve = move || {
                for (address, reply) in questions {
                    let _ = reply.send(address.resolve());
                }
            };
            match thread::Builder::new().name("resolver".into()).spawn(serve) {
                Ok(_) => *resolver = Some((process::id(), sender)),
                Err(error) => return Self::ready(Err(error)),
            }
        }
        let (reply, answer) = mpsc::channel();
        let _ = resolver.as_ref().map(|(_, questions)| questions.send((address.clone(), reply)));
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_forked_child_starts_its_own_resolver() {
        let (of_the_parent, _never_read) = mpsc::channel();
        *lock(&RESOLVER) = Some((process::id() + 1, of_the_parent));
        let Lookup(answer) = Lookup::system(&Address::new("localhost", 9));
        let found = answer.recv_timeout(Duration::from_secs(30)).unwrap().unwrap();
        assert!(found[0].ip().is_loopback(), "{found:?}");
    }
}
