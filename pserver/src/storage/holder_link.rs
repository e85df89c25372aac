//! A shard's connection to the holder of its second copy, or to a shard from which it reads an
//! earlier generation.
//!
//! A task makes its requests through a [`HolderClient`], as if they blocked. The [`HolderLink`] moves
//! the bytes on the worker's turns. The two share a mailbox.

use std::future::poll_fn;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::time::{Duration, Instant};

use mio::Token;
use outrigger_transport::{
    Address, Buf, BufMut, Disconnect, Event, Link, Message, Options, Poller, Pool,
};

use crate::Error;
use crate::wire::{CopyRequest, MAX_BLOB, Reply, Request, copy_reply, one_line};

/// How long a task waits for a connection before it stalls. The shard decides whether to try again.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A token that no server uses, so that the simulator can tell the link's events apart.
pub const TOKEN: Token = Token(usize::MAX - 1);
/// The largest body of a reply: a listing with a job, or a chunk of a file.
const MAX_REPLY_BYTES: u64 = 2 * MAX_BLOB;

/// Why a task did not finish.
pub enum TaskError {
    /// The holder cannot be reached now, for this cause.
    Stalled(String),
    Failed(Error),
}

/// The end of the mailbox that tasks use. Clones share the mailbox.
#[derive(Clone, Default)]
pub struct HolderClient {
    mailbox: Arc<Mutex<Mailbox>>,
    /// The buffers for chunks, in both directions.
    pub pool: Pool,
}

#[derive(Default)]
struct Mailbox {
    /// The address to which a task wants a connection, until it has one.
    wanted: Option<Address>,
    outgoing: Option<Message>,
    reply: Option<(copy_reply::Kind, Buf)>,
    /// Why the task's connection has ended, or did not open.
    failure: Option<String>,
    /// Whether the pserver is stopping, so that no task may wait.
    has_hung_up: bool,
    has_progressed: bool,
}

/// The end of the mailbox that owns the link.
pub struct HolderLink {
    client: HolderClient,
    options: Options,
    pub link: Option<(Address, Link)>,
    /// When the task that waits for a connection stalls.
    connect_deadline: Option<Instant>,
    /// The reply whose body is on its way.
    arriving: Option<copy_reply::Kind>,
    /// Why the link last gave up or was refused.
    link_error: Option<String>,
    /// Whether a connection has ended since the worker last looked. The holder may have lost files.
    pub has_lost_connection: bool,
}

impl From<Error> for TaskError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl HolderClient {
    fn mailbox(&self) -> MutexGuard<'_, Mailbox> {
        self.mailbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for a connection. Every later request fails once that connection has ended.
    pub async fn connect(&self, address: &Address) -> Result<(), TaskError> {
        {
            let mut mailbox = self.mailbox();
            (mailbox.failure, mailbox.reply) = (None, None);
            mailbox.wanted = Some(address.clone());
        }
        self.wait_for(|mailbox| mailbox.wanted.is_none().then_some(())).await
    }

    /// Sends a request, and waits for no reply.
    pub async fn send(&self, request: CopyRequest, body: Vec<Buf>) -> Result<(), TaskError> {
        {
            let mut mailbox = self.mailbox();
            if mailbox.failure.is_none() {
                mailbox.outgoing = Some(Request::Copy(request).with_body(body));
            }
        }
        self.wait_for(|mailbox| mailbox.outgoing.is_none().then_some(())).await
    }

    /// Sends a request, and returns its reply with that reply's body.
    pub async fn call(
        &self,
        request: CopyRequest,
        body: Vec<Buf>,
    ) -> Result<(copy_reply::Kind, Buf), TaskError> {
        self.send(request, body).await?;
        self.receive().await
    }

    /// Waits for the reply to the last request that was sent.
    pub async fn receive(&self) -> Result<(copy_reply::Kind, Buf), TaskError> {
        self.wait_for(|mailbox| mailbox.reply.take()).await
    }

    async fn wait_for<T>(&self, take: impl Fn(&mut Mailbox) -> Option<T>) -> Result<T, TaskError> {
        poll_fn(|_| {
            let mut mailbox = self.mailbox();
            if mailbox.has_hung_up {
                return Poll::Ready(Err(TaskError::Stalled("the pserver is stopping".into())));
            }
            match &mailbox.failure {
                Some(cause) => Poll::Ready(Err(TaskError::Stalled(cause.clone()))),
                None => take(&mut mailbox).map_or(Poll::Pending, |taken| Poll::Ready(Ok(taken))),
            }
        })
        .await
    }

    /// Makes every wait for the holder fail from now on.
    pub fn hang_up(&self) {
        self.mailbox().has_hung_up = true;
    }

    /// Records that more of a file has arrived, here or at the holder.
    pub fn note_progress(&self) {
        self.mailbox().has_progressed = true;
    }

    pub fn take_has_progressed(&self) -> bool {
        mem::take(&mut self.mailbox().has_progressed)
    }
}

impl HolderLink {
    pub fn new(client: HolderClient, options: Options) -> Self {
        let (link, connect_deadline, arriving, link_error) = Default::default();
        Self {
            client,
            options,
            link,
            connect_deadline,
            arriving,
            link_error,
            has_lost_connection: false,
        }
    }

    pub fn is_connected(&self) -> bool {
        self.link.as_ref().is_some_and(|(_, link)| link.outage().is_none())
    }

    /// Keeps a link to this address from now on, or to none.
    pub fn point_at(&mut self, address: Option<&Address>, poller: &Poller, now: Instant) {
        if self.link.as_ref().map(|(present, _)| present) != address {
            (self.arriving, self.link_error) = (None, None);
            self.link = address.map(|address| {
                let name = address.to_string();
                (
                    address.clone(),
                    Link::new(name, address.clone(), &self.options, poller, TOKEN, now),
                )
            });
        }
    }

    /// When `turn` next has work, even with no event.
    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let (mailbox, link) = (self.client.mailbox(), self.link.as_ref().map(|(_, link)| link));
        let can_send = mailbox.outgoing.is_some() && link.is_some_and(Link::has_room);
        if can_send || (mailbox.wanted.is_some() && self.connect_deadline.is_none()) {
            return Some(now);
        }
        link.and_then(Link::wake_at).into_iter().chain(self.connect_deadline).min()
    }

    /// Dials, sends and receives for the task, as far as that is possible without waiting.
    pub fn turn(&mut self, poller: &Poller, now: Instant) {
        let client = self.client.clone();
        let mailbox = &mut *client.mailbox();
        if let Some(wanted) = &mailbox.wanted {
            self.point_at(Some(wanted), poller, now);
            self.connect_deadline.get_or_insert(now + CONNECT_TIMEOUT);
        }
        while let Some((_, link)) = &mut self.link {
            if link.has_room()
                && let Some(message) = mailbox.outgoing.take()
            {
                link.send(message).expect("there is room");
            }
            match link.poll(now) {
                Ok(Some(event)) => self.handle_event(event, mailbox, now),
                Ok(None) => break,
                // The shard decides when to give up, so the link just goes on dialling.
                Err(error) => self.link_error = Some(error.to_string()),
            }
        }
        let (Some(deadline), Some((address, link))) = (self.connect_deadline, &self.link) else {
            return;
        };
        if let Some(outage) = link.outage() {
            if now < deadline {
                return;
            }
            let cause = self.link_error.take().unwrap_or_else(|| format!("{address}: {outage}"));
            mailbox.failure = Some(cause);
        }
        (mailbox.wanted, self.connect_deadline) = (None, None);
    }

    fn handle_event(&mut self, event: Event, mailbox: &mut Mailbox, now: Instant) {
        let (address, link) = self.link.as_mut().expect("only a link has events");
        match event {
            Event::Head { head, body_len } => {
                let buffer = (body_len <= MAX_REPLY_BYTES)
                    .then(|| self.client.pool.take(body_len as usize).ok())
                    .flatten();
                let problem = match (Reply::from_head(&head), buffer) {
                    (Some(Reply::Copy(reply)), Some(buffer)) if reply.kind.is_some() => {
                        self.arriving = reply.kind;
                        return link.land(vec![buffer]);
                    }
                    (Some(Reply::Refused(failure) | Reply::Aborted(failure)), _) => {
                        one_line(&failure.cause)
                    }
                    _ => "a reply that fits no request".into(),
                };
                link.reconnect(Disconnect::Protocol(problem), now);
            }
            Event::Body(mut buffers) => {
                let body = buffers.pop().map(BufMut::freeze).unwrap_or_default();
                mailbox.reply = self.arriving.take().map(|reply| (reply, body));
            }
            Event::Lost { cause, .. } => {
                self.has_lost_connection = true;
                // A task that still waits for a connection can use the next one.
                if mailbox.wanted.is_none() {
                    (mailbox.outgoing, mailbox.reply) = (None, None);
                    mailbox.failure = Some(format!("{address}: {cause}"));
                }
            }
            _ => {}
        }
    }
}
