//! How the nodes of a job exchange their addresses, and learn that the job has failed or finished.
//!
//! The node of pserver 0 runs the coordinator, and every node reports to it over TCP, under the
//! job's token. Training never goes through the coordinator. Without it a job still runs, unless the
//! pservers' addresses come from each node's interfaces. But a failure then reaches the other nodes
//! only when their timeouts run out.

mod coordinator;
mod messages;
mod threads;

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use outrigger_text::units;
use outrigger_transport::blocking::Server;
use outrigger_transport::{Address, Error, Options, TransportKind};

use super::config::LaunchConfig;
use super::plan::{AddressSource, Plan};
use super::settings::{LAUNCH_PORT, RECONNECT_TIMEOUT};
use super::token::JobToken;
use crate::failure::Failure;
use coordinator::Coordinator;
pub use messages::NodeStatus;
use messages::{JobShape, JobStatus, NodeReport};
use threads::{Agent, Update};

const SERVICE: &str = "launch";
/// How long the agent tries to reach the coordinator before it warns.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long trainers wait for the coordinator to confirm that their node is not running already.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a node that is done stays at most, so that the other nodes hear of its end.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);
const WARNING_PERIOD: Duration = Duration::from_secs(10);

/// This node's view of the other nodes.
pub struct Rendezvous {
    /// This node, as failures name it: `node 1 on node7`.
    name: String,
    /// What trainers dial, once that is known.
    pservers: Option<Vec<String>>,
    /// `None` on a job's only node.
    link: Option<CoordinatorLink>,
    joined_at: Instant,
    reconnect_timeout: Duration,
    next_warning: Instant,
}

/// A node's contact with the coordinator, through the agent's thread.
struct CoordinatorLink {
    address: Address,
    statuses: Sender<NodeStatus>,
    updates: Receiver<Update>,
    /// The status that was last handed to the agent.
    sent: NodeStatus,
    /// The coordinator's latest reply.
    received: Option<JobStatus>,
    /// Why the coordinator has refused this node's handshake, if it has.
    refusal: Option<String>,
    /// Whether this node runs the coordinator, and other nodes still need it.
    is_needed: bool,
    /// When this node first said that it is leaving.
    leaving_since: Option<Instant>,
}

impl Rendezvous {
    pub fn join(config: &LaunchConfig, plan: &Plan, token: &JobToken) -> Result<Self, Failure> {
        let is_alone = plan.node.count == 1;
        let pservers = match plan.address_source {
            AddressSource::Interfaces if is_alone => {
                Some(plan.own_pservers.iter().map(|own| own.address.to_string()).collect())
            }
            AddressSource::Interfaces => None,
            _ => Some(plan.pservers.iter().map(Address::to_string).collect()),
        };
        Ok(Self {
            name: format!("node {} on {}", plan.node.rank, plan.node.host_name()),
            pservers,
            link: if is_alone { None } else { Some(CoordinatorLink::open(config, plan, token)?) },
            joined_at: Instant::now(),
            reconnect_timeout: config.listener.connection.reconnect_timeout,
            next_warning: Instant::now() + WARNING_PERIOD,
        })
    }

    /// Tells the coordinator how this node is doing, and takes in what has come from it.
    pub fn exchange(&mut self, status: NodeStatus) {
        let Some(link) = &mut self.link else { return };
        link.send(status);
        while let Ok(update) = link.updates.try_recv() {
            if let Update::Status(JobStatus { pservers: Some(pservers), .. }) = &update {
                self.pservers.get_or_insert_with(|| pservers.clone());
            }
            link.handle(update);
        }
    }

    /// What trainers dial, once they may start.
    pub fn pservers(&self) -> Option<&[String]> {
        let has_reply = |link: &CoordinatorLink| link.received.is_some() || link.refusal.is_some();
        let may_start = self.link.as_ref().is_none_or(has_reply)
            || self.joined_at.elapsed() >= ADMISSION_TIMEOUT;
        if may_start { self.pservers.as_deref() } else { None }
    }

    /// Fails if the pservers' addresses are still unknown, and will not come.
    pub fn check_deadline(&mut self) -> Result<(), Failure> {
        let (None, Some(link)) = (&self.pservers, &self.link) else { return Ok(()) };
        if let Some(refusal) = &link.refusal {
            return Err(Failure::usage(format_args!("{}: {refusal}", self.name)));
        }
        let awaited = match &link.received {
            Some(job) => format!("node(s) {}", units::list(&job.missing_nodes)),
            None => format!("the launch at {}", link.address),
        };
        let (now, waited) = (Instant::now(), self.joined_at.elapsed());
        let wait = format!("waited {waited:.0?} for {awaited} to give the pservers' addresses");
        if waited >= self.reconnect_timeout {
            return Err(Failure::timeout(format_args!(
                "{}: {wait}; start every node, or raise {RECONNECT_TIMEOUT}",
                self.name
            )));
        }
        if now >= self.next_warning {
            self.next_warning = now + WARNING_PERIOD;
            tracing::warn!("{wait}");
        }
        Ok(())
    }

    /// The job's first failure, as the coordinator sees it.
    pub fn failure(&self) -> Option<&Failure> {
        self.job()?.failure.as_ref()
    }

    /// Whether the trainers of all nodes have finished.
    pub fn is_trained(&self) -> bool {
        self.job().is_some_and(|job| job.is_trained)
    }

    /// The restarts on all nodes, as far as this node has heard.
    pub fn restarts(&self) -> u64 {
        self.job().map_or(0, |job| job.restarts)
    }

    /// Whether this node, which has said that it is leaving, may now exit.
    pub fn may_leave(&self) -> bool {
        let Some(link) = &self.link else { return true };
        let is_released = link.refusal.is_some() || self.job().is_some_and(|job| job.may_leave);
        (is_released && !link.is_needed)
            || link.leaving_since.is_some_and(|since| since.elapsed() >= LEAVE_TIMEOUT)
    }

    fn job(&self) -> Option<&JobStatus> {
        self.link.as_ref()?.received.as_ref()
    }
}

impl CoordinatorLink {
    /// Starts the agent, and on the node of pserver 0 the coordinator too.
    fn open(config: &LaunchConfig, plan: &Plan, token: &JobToken) -> Result<Self, Failure> {
        let (address, options) = (coordinator_address(config, plan)?, options(config, token)?);
        let report = first_report(plan, &options);
        let (update_sender, updates) = mpsc::channel();
        let mut is_needed = false;
        if plan.runs_first_pserver() {
            let own = Address::new(plan.own_pservers[0].listen.to_string(), address.port());
            let coordinator = Coordinator::new(report.shape.clone(), plan.pservers.clone());
            is_needed = start_coordinator(&own, &options, coordinator, update_sender.clone())?;
        }
        let (statuses, status_receiver) = mpsc::channel();
        let agent = Agent {
            coordinator: address.clone(),
            options,
            report,
            statuses: status_receiver,
            updates: update_sender,
            has_reported_outage: false,
        };
        crate::threads::spawn("agent", move || agent.run())?;
        Ok(Self {
            address,
            statuses,
            updates,
            sent: NodeStatus::default(),
            received: None,
            refusal: None,
            is_needed,
            leaving_since: None,
        })
    }

    fn send(&mut self, status: NodeStatus) {
        if status.is_leaving {
            self.leaving_since.get_or_insert_with(Instant::now);
        }
        if status != self.sent {
            // The agent is gone once it has been refused, or has been told that it may leave.
            let _ = self.statuses.send(status.clone());
            self.sent = status;
        }
    }

    fn handle(&mut self, update: Update) {
        let known_failure = self.received.as_ref().and_then(|job| job.failure.clone());
        match update {
            Update::Status(mut job) => {
                // A coordinator that has been restarted has forgotten the failure.
                job.failure = known_failure.or(job.failure);
                self.received = Some(job);
            }
            Update::Unreachable(_) if self.sent.is_leaving || known_failure.is_some() => {}
            Update::Unreachable(cause) => tracing::warn!(
                "cannot reach the launch at {}: {cause}; meanwhile the nodes do not hear of each \
                 other's failures",
                self.address
            ),
            Update::Refused(reason) => self.refusal = Some(reason),
            Update::CoordinatorNeeded(is_needed) => self.is_needed = is_needed,
        }
    }
}

/// Starts the coordinator's thread, and returns whether that worked. The job can run without one.
fn start_coordinator(
    address: &Address,
    options: &Options,
    coordinator: Coordinator,
    updates: Sender<Update>,
) -> Result<bool, Failure> {
    // If the port is taken because this node is running already, its coordinator will say so.
    let server = match Server::bind(address, options) {
        Ok(server) => server,
        Err(Error::Listen { address, cause }) => {
            tracing::warn!(
                "the other nodes cannot reach this one: cannot listen on {address}: {cause}; \
                 check {LAUNCH_PORT}"
            );
            return Ok(false);
        }
        Err(error) => {
            tracing::warn!("the other nodes cannot reach this one: {error}");
            return Ok(false);
        }
    };
    crate::threads::spawn("coordinator", move || {
        if let Err(error) = threads::serve(server, coordinator, &updates) {
            tracing::warn!("the other nodes can no longer reach this one: {error}");
        }
    })?;
    Ok(true)
}

/// By default, the coordinator has the port after the last pserver's on the first pserver's host.
fn coordinator_address(config: &LaunchConfig, plan: &Plan) -> Result<Address, Failure> {
    let host = plan.pservers[0].host();
    if let Some(port) = config.launch_port {
        return Ok(Address::new(host, port.get()));
    }
    let on_host = plan.pservers.iter().filter(|pserver| pserver.host() == host);
    let last = on_host.map(Address::port).max().unwrap_or_default();
    match u16::try_from(usize::from(last) + config.shards_per_pserver) {
        Ok(port) => Ok(Address::new(host, port)),
        Err(_) => {
            Err(Failure::usage(format_args!("no port follows the pservers'; give {LAUNCH_PORT}")))
        }
    }
}

fn options(config: &LaunchConfig, token: &JobToken) -> Result<Options, Failure> {
    let transport = TransportKind::Tcp.open_with(&config.listener.connection.transport_settings)?;
    let mut options = Options::new(transport, SERVICE);
    options.job.clone_from(&config.listener.connection.job_name);
    options.secret = token.secret();
    options.insecure = config.listener.insecure;
    options.reconnect_timeout = CONNECT_TIMEOUT;
    options.spin = Duration::ZERO;
    Ok(options)
}

fn first_report(plan: &Plan, options: &Options) -> NodeReport {
    let list: Vec<_> = plan.pservers.iter().map(Address::to_string).collect();
    let shape = JobShape {
        nodes: plan.node.count,
        trainers: plan.trainers,
        pservers: list.len(),
        digest: blake3::hash(list.join(",").as_bytes()).to_hex()[..8].to_owned(),
    };
    let own_pservers = plan.own_pservers.iter().map(|own| (own.index, own.address.to_string()));
    NodeReport {
        shape,
        node: plan.node.rank,
        host: plan.node.host_name(),
        incarnation: options.incarnation,
        pservers: own_pservers.collect(),
        wants_pservers: plan.address_source == AddressSource::Interfaces,
        status: NodeStatus::default(),
    }
}
