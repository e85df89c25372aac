//! A [`Listener`] on the connection manager.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use mio::Interest;
use mio::unix::SourceFd;

use super::RdmaError;
use super::channel::RdmaChannel;
use super::verbs::{CmEvent, CmId, EventChannel};
use crate::source::forward_source;
use crate::{Channel, Listener};

/// The RDMA back end's [`Listener`]: turns connection requests into channels.
pub struct RdmaListener {
    /// `None` while the listener's device is gone. Each `accept` then tries to listen again.
    id: Option<CmId>,
    events: Arc<EventChannel>,
    address: SocketAddr,
}

impl RdmaListener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let events = EventChannel::new()?;
        let id = listen(&events, address)?;
        Ok(Self { address: id.local_address()?, id: Some(id), events })
    }

    /// The next connection and its peer's address.
    pub fn next(&mut self) -> io::Result<Option<(RdmaChannel, SocketAddr)>> {
        loop {
            let id = match &mut self.id {
                Some(id) => id,
                None => self.id.insert(listen(&self.events, self.address)?),
            };
            match id.next_event()? {
                None => return Ok(None),
                Some(CmEvent::Request(id, depth)) => {
                    let peer = id.peer_address()?;
                    let mut channel = RdmaChannel::new(id);
                    if channel.accept(depth)? {
                        return Ok(Some((channel, peer)));
                    }
                }
                Some(CmEvent::Ended(failure)) => {
                    self.id = None;
                    return Err(failure.into());
                }
                Some(_) => {}
            }
        }
    }
}

fn listen(events: &Arc<EventChannel>, address: SocketAddr) -> Result<CmId, RdmaError> {
    let mut id = CmId::new(events.clone())?;
    id.bind(address)?;
    id.listen()?;
    Ok(id)
}

impl Listener for RdmaListener {
    fn accept(&mut self) -> io::Result<Option<(Box<dyn Channel>, SocketAddr)>> {
        Ok(self.next()?.map(|(channel, peer)| (Box::new(channel) as _, peer)))
    }

    fn address(&self) -> SocketAddr {
        self.address
    }
}

forward_source!(RdmaListener, |listener, _| (
    SourceFd(&listener.events.as_raw_fd()),
    Interest::READABLE
));
