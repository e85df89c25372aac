//! One completion queue for all connections of a poller on one device.
//!
//! Whichever connection polls the queue sorts the completions into each member's inbox. While the
//! thread spins, that takes no system call, and the queue is not armed. Before the thread sleeps the
//! queue is armed once, however many connections it serves.
//!
//! The queue's descriptor is registered under the token of one member, the *watcher*. Another member
//! gets its poll event by having its TCP socket registered again: the socket is always writable, so
//! the poller reports it anew.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::{io, mem, ptr};

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use super::completion_queue::{CompletionQueue, WorkCompletion};
use super::device::Device;
use crate::Readiness;
use crate::rdma::RdmaError;
use crate::rdma::protocol::{MAX_READS, MAX_RECEIVES, MAX_SENDS};
use crate::sync::lock;

/// The most connections that share a queue. A queue cannot grow on every device, and must have room
/// for every request, since each one completes when its connection fails.
const MAX_MEMBERS: usize = 64;
const CAPACITY: usize = MAX_MEMBERS * (MAX_SENDS + MAX_READS + MAX_RECEIVES);

/// The pollers that have RDMA channels, each with the descriptor of its registry.
static POLLERS: Mutex<Vec<(RawFd, Weak<PollerQueues>)>> = Mutex::new(Vec::new());

/// The completion queues of one poller.
pub struct PollerQueues {
    pub registry: Registry,
    queues: Mutex<Vec<Weak<SharedQueue>>>,
}

/// What it takes to raise a poll event for a channel.
#[derive(Clone, Copy)]
pub struct Waker {
    pub socket: RawFd,
    pub token: Token,
}

struct SharedQueue {
    poller: Arc<PollerQueues>,
    device: &'static Device,
    state: Mutex<QueueState>,
}

struct QueueState {
    queue: CompletionQueue,
    members: BTreeMap<u32, Member>,
    /// The id of the last member that joined. Ids are not reused, so that a destroyed queue pair's
    /// completions reach nobody.
    last_id: u32,
    /// The member under whose token the queue's descriptor is registered.
    watcher: Option<u32>,
    /// How many members rely on poll events, since they are not being peeked at.
    sleepers: usize,
    /// Whether the queue will raise an event, or has raised one that has not been taken yet.
    is_armed: bool,
    failure: Option<RdmaError>,
}

struct Member {
    /// `None` while the channel is not registered.
    waker: Option<Waker>,
    inbox: Vec<WorkCompletion>,
    flags: Arc<MemberFlags>,
    is_peeked_at: bool,
    /// Whether a poll event is on its way.
    is_woken: bool,
}

/// What a member can find out without the queue's lock.
#[derive(Default)]
struct MemberFlags {
    has_event: AtomicBool,
    has_completions: AtomicBool,
    is_watcher: AtomicBool,
}

/// A queue pair's place in a shared completion queue. Drop it after the queue pair.
pub struct QueueMember {
    queue: Arc<SharedQueue>,
    id: u32,
    flags: Arc<MemberFlags>,
    is_peeked_at: bool,
}

impl PollerQueues {
    /// The queues of the poller with which the socket of `waker` has just been registered.
    pub fn of(registry: &Registry, waker: Waker) -> io::Result<Arc<Self>> {
        let mut pollers = lock(&POLLERS);
        pollers.retain(|(_, poller)| poller.strong_count() > 0);
        // A new poller may have the descriptor of an old one, but the old one does not have the socket.
        let known = pollers.iter().filter(|(fd, _)| *fd == registry.as_raw_fd());
        let mut known = known.filter_map(|(_, poller)| poller.upgrade());
        if let Some(poller) = known.find(|poller| poller.try_wake(waker).is_ok()) {
            return Ok(poller);
        }
        let poller = Arc::new(Self { registry: registry.try_clone()?, queues: Mutex::default() });
        pollers.push((registry.as_raw_fd(), Arc::downgrade(&poller)));
        Ok(poller)
    }

    /// Raises a poll event for a channel. That fails only if the channel is not registered.
    pub fn wake(&self, waker: Waker) {
        let _ = self.try_wake(waker);
    }

    fn try_wake(&self, Waker { socket, token }: Waker) -> io::Result<()> {
        self.registry.reregister(
            &mut SourceFd(&socket),
            token,
            Interest::READABLE | Interest::WRITABLE,
        )
    }

    /// A place in one of this poller's queues on `device`.
    pub(super) fn join(
        self: &Arc<Self>,
        device: &'static Device,
        waker: Waker,
    ) -> Result<QueueMember, RdmaError> {
        let mut queues = lock(&self.queues);
        queues.retain(|queue| queue.strong_count() > 0);
        let has_room = |queue: &Arc<SharedQueue>| {
            let state = lock(&queue.state);
            ptr::eq(queue.device, device)
                && state.members.len() < MAX_MEMBERS
                && state.failure.is_none()
        };
        let queue = match queues.iter().filter_map(Weak::upgrade).find(has_room) {
            Some(queue) => queue,
            None => {
                let state =
                    Mutex::new(QueueState::new(CompletionQueue::new(device.context, CAPACITY)?));
                let queue = Arc::new(SharedQueue { poller: self.clone(), device, state });
                queues.push(Arc::downgrade(&queue));
                queue
            }
        };
        let flags = Arc::<MemberFlags>::default();
        let mut state = lock(&queue.state);
        state.last_id += 1;
        let id = state.last_id;
        let member = Member {
            waker: Some(waker),
            inbox: Vec::new(),
            flags: flags.clone(),
            is_peeked_at: false,
            is_woken: false,
        };
        state.members.insert(id, member);
        state.sleepers += 1;
        state.appoint_watcher(self);
        state.poll_and_arm(id, self);
        drop(state);
        Ok(QueueMember { queue, id, flags, is_peeked_at: false })
    }
}

impl QueueState {
    fn new(queue: CompletionQueue) -> Self {
        Self {
            queue,
            members: BTreeMap::new(),
            last_id: 0,
            watcher: None,
            sleepers: 0,
            is_armed: false,
            failure: None,
        }
    }

    fn member(&mut self, id: u32) -> &mut Member {
        self.members.get_mut(&id).expect("a member stays until it is dropped")
    }

    /// Sorts the waiting completions into inboxes, and raises events for all members but `caller`.
    fn poll(&mut self, caller: u32, poller: &PollerQueues) {
        let members = &mut self.members;
        let polled = self.queue.poll(|completion| {
            if let Some(member) = members.get_mut(&completion.member()) {
                member.inbox.push(completion);
                member.flags.has_completions.store(true, Ordering::Release);
                member.raise_event(completion.member() != caller, poller);
            }
        });
        if let Err(failure) = polled {
            self.fail(failure, poller);
        }
    }

    /// Polls, and arms the queue if a member relies on its events.
    ///
    /// Polling comes first, since some cards raise an event for completions that are waiting when the
    /// queue is armed. It comes again afterwards, since the other cards raise none for them.
    fn poll_and_arm(&mut self, caller: u32, poller: &PollerQueues) {
        self.poll(caller, poller);
        if self.sleepers > 0 && !mem::replace(&mut self.is_armed, true) {
            if let Err(failure) = self.queue.arm() {
                self.fail(failure, poller);
            }
            self.poll(caller, poller);
        }
    }

    fn fail(&mut self, failure: RdmaError, poller: &PollerQueues) {
        if self.failure.is_none() {
            self.failure = Some(failure);
            for member in self.members.values_mut() {
                member.flags.has_completions.store(true, Ordering::Release);
                member.raise_event(true, poller);
            }
        }
    }

    /// Registers the queue's descriptor under a registered member's token, unless it is already.
    fn appoint_watcher(&mut self, poller: &PollerQueues) {
        let mut registered =
            self.members.iter().filter_map(|(&id, member)| Some((id, member.waker?.token)));
        if self.watcher.is_none()
            && let Some((id, token)) = registered.next()
        {
            self.watcher = Some(id);
            self.member(id).flags.is_watcher.store(true, Ordering::Relaxed);
            let descriptor = &mut SourceFd(&self.queue.as_raw_fd());
            if let Err(cause) = poller.registry.register(descriptor, token, Interest::READABLE) {
                self.fail(RdmaError::call("epoll_ctl", &cause), poller);
            }
        }
    }
}

impl Member {
    /// Notes that the member has something to do. If it relies on poll events and `needs_wake_up`,
    /// it gets one.
    fn raise_event(&mut self, needs_wake_up: bool, poller: &PollerQueues) {
        self.flags.has_event.store(true, Ordering::Release);
        if let Some(waker) = self.waker.filter(|_| needs_wake_up && !self.is_peeked_at)
            && !mem::replace(&mut self.is_woken, true)
        {
            poller.wake(waker);
        }
    }
}

impl QueueMember {
    /// The number that the member's work requests must carry; see [`WorkCompletion::member`].
    pub(super) fn id(&self) -> u32 {
        self.id
    }

    pub(super) fn as_ptr(&self) -> *mut rdma_sys::ibv_cq {
        lock(&self.queue.state).queue.as_ptr()
    }

    /// Takes a poll event for this member's token.
    pub fn notify(&mut self, readiness: Readiness) {
        let (mut state, poller) = (lock(&self.queue.state), &self.queue.poller);
        state.member(self.id).is_woken = false;
        if readiness.readable && state.watcher == Some(self.id) {
            match state.queue.take_event() {
                Ok(has_fired) => state.is_armed &= !has_fired,
                Err(failure) => state.fail(failure, poller),
            }
        }
        if readiness.readable {
            state.poll_and_arm(self.id, poller);
        }
    }

    /// See [`Channel::peek`](crate::Channel::peek). Only the watcher polls the queue, so that a round
    /// of peeks polls it once.
    pub fn peek(&mut self) -> bool {
        if !mem::replace(&mut self.is_peeked_at, true) {
            let mut state = lock(&self.queue.state);
            state.member(self.id).is_peeked_at = true;
            state.sleepers -= 1;
        }
        if self.flags.is_watcher.load(Ordering::Relaxed) {
            lock(&self.queue.state).poll(self.id, &self.queue.poller);
        }
        self.take_event()
    }

    /// See [`Channel::resume_events`](crate::Channel::resume_events).
    pub fn resume_events(&mut self) -> bool {
        if mem::take(&mut self.is_peeked_at) {
            let mut state = lock(&self.queue.state);
            state.member(self.id).is_peeked_at = false;
            state.sleepers += 1;
            if !state.is_armed {
                state.poll_and_arm(self.id, &self.queue.poller);
            }
        }
        self.take_event()
    }

    fn take_event(&self) -> bool {
        self.flags.has_event.load(Ordering::Relaxed)
            && self.flags.has_event.swap(false, Ordering::Acquire)
    }

    /// Makes sure that the member gets another turn, by a poll event or by a peek.
    pub fn raise_event(&self) {
        lock(&self.queue.state).member(self.id).raise_event(true, &self.queue.poller);
    }

    /// Moves this member's completions into `taken`, which must be empty. Unless it `asks_device`,
    /// it takes only those that are in its inbox already.
    pub(super) fn take(
        &mut self,
        asks_device: bool,
        taken: &mut Vec<WorkCompletion>,
    ) -> Result<(), RdmaError> {
        if !asks_device && !self.flags.has_completions.load(Ordering::Acquire) {
            return Ok(());
        }
        let mut state = lock(&self.queue.state);
        if asks_device {
            state.poll(self.id, &self.queue.poller);
        }
        mem::swap(&mut state.member(self.id).inbox, taken);
        if !taken.is_empty() {
            self.flags.has_event.store(false, Ordering::Relaxed);
        }
        self.flags.has_completions.store(false, Ordering::Relaxed);
        state.failure.clone().map_or(Ok(()), Err)
    }

    /// Notes that the channel has been registered again, which must be with the same poller.
    pub fn register(&mut self, poller: &Arc<PollerQueues>, waker: Waker) -> io::Result<()> {
        if !Arc::ptr_eq(poller, &self.queue.poller) {
            return Err(io::Error::other("an RDMA connection cannot move to another poller"));
        }
        let mut state = lock(&self.queue.state);
        state.member(self.id).waker = Some(waker);
        state.appoint_watcher(poller);
        Ok(())
    }

    /// Notes that the channel gets no more poll events, and passes the watcher's part on.
    pub fn deregister(&mut self) {
        let (mut state, poller) = (lock(&self.queue.state), &self.queue.poller);
        state.member(self.id).waker = None;
        if state.watcher.take_if(|watcher| *watcher == self.id).is_some() {
            self.flags.is_watcher.store(false, Ordering::Relaxed);
            let _ = poller.registry.deregister(&mut SourceFd(&state.queue.as_raw_fd()));
            state.appoint_watcher(poller);
        }
    }
}

impl Drop for QueueMember {
    fn drop(&mut self) {
        self.deregister();
        let mut state = lock(&self.queue.state);
        state.members.remove(&self.id);
        state.sleepers -= usize::from(!self.is_peeked_at);
        // The queue pair's last completions must not take the next member's room.
        state.poll(self.id, &self.queue.poller);
    }
}
