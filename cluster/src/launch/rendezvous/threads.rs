//! The two threads that talk over the network: the coordinator's server, and every node's agent,
//! which reports to it. Both end with the process.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_transport::blocking::{Client, Server};
use outrigger_transport::{Address, Error, Options, Severity};

use super::coordinator::{Coordinator, NetworkView};
use super::messages::{self, JobStatus, MAX_BYTES, NodeReport, NodeStatus};

const REPORT_PERIOD: Duration = Duration::from_secs(1);
/// The time between reports while a node waits for the reply to change.
const SHORT_PERIOD: Duration = Duration::from_millis(50);

/// What the two threads tell their node.
pub enum Update {
    /// The coordinator's latest reply.
    Status(JobStatus),
    /// The coordinator cannot be reached, for this reason. The agent keeps trying.
    Unreachable(String),
    /// The coordinator has refused this node's handshake, for this reason. The agent has ended.
    Refused(String),
    /// This node runs the coordinator. The value says whether other nodes still need it.
    CoordinatorNeeded(bool),
}

/// Answers the nodes' reports. Returns only if the server fails.
pub fn serve(
    mut server: Server,
    mut coordinator: Coordinator,
    updates: &Sender<Update>,
) -> Result<(), Error> {
    server.set_max_body(MAX_BYTES);
    let mut was_done = false;
    loop {
        // Replies leave during this call, so the last ones are out before this node may exit.
        let received = server.receive_within(SHORT_PERIOD)?;
        let is_open = |id| server.peer_address(id).is_some();
        let network = NetworkView { now: Instant::now(), is_open: &is_open };
        let is_done = coordinator.is_done(&network);
        if is_done != was_done {
            let _ = updates.send(Update::CoordinatorNeeded(!is_done));
            was_done = is_done;
        }
        if let Some((id, message)) = received
            && let Some(report) = messages::decode(&message)
        {
            let reply = messages::encode(&coordinator.handle(id, report, &network), server.pool())?;
            // The send fails only for a node that does not read its replies.
            let _ = server.send(id, reply);
        }
    }
}

/// Sends one node's reports to the coordinator, and passes the replies back.
pub struct Agent {
    pub coordinator: Address,
    pub options: Options,
    pub report: NodeReport,
    /// The node's status, whenever it changes.
    pub statuses: Receiver<NodeStatus>,
    pub updates: Sender<Update>,
    /// Whether the node has been told of the present outage.
    pub has_reported_outage: bool,
}

impl Agent {
    /// Reports, and reconnects, until the node needs no more replies or is refused.
    pub fn run(mut self) {
        while let Err(error) = self.report_on_one_connection() {
            if !self.has_reported_outage {
                let cause = match &error {
                    Error::Unreachable { cause, .. } => cause.clone(),
                    Error::Lost { cause, .. } => cause.to_string(),
                    other => other.to_string(),
                };
                let _ = self.updates.send(Update::Unreachable(cause));
                self.has_reported_outage = true;
            }
            if error.severity() != Severity::Transient {
                let _ = self.updates.send(Update::Refused(error.to_string()));
                return;
            }
            thread::sleep(SHORT_PERIOD);
        }
    }

    fn report_on_one_connection(&mut self) -> Result<(), Error> {
        let mut client = Client::connect(&self.coordinator, &self.options)?;
        client.set_max_body(MAX_BYTES);
        loop {
            if let Some(latest) = self.statuses.try_iter().last() {
                self.report.status = latest;
            }
            client.send(messages::encode(&self.report, client.pool())?)?;
            let reply: JobStatus = messages::decode(&client.receive()?).ok_or_else(|| {
                let reason = "its answer makes no sense; run one release everywhere".into();
                Error::Refused { peer: self.coordinator.to_string(), reason }
            })?;
            self.has_reported_outage = false;
            if reply.pservers.is_some() {
                self.report.wants_pservers = false;
            }
            let pause = if reply.failure.is_some() {
                SHORT_PERIOD
            } else if self.report.wants_pservers {
                REPORT_PERIOD / 4
            } else {
                REPORT_PERIOD
            };
            let may_leave = reply.may_leave;
            let _ = self.updates.send(Update::Status(reply));
            if may_leave {
                return Ok(());
            }
            match self.statuses.recv_timeout(pause) {
                Ok(status) => self.report.status = status,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }
}
