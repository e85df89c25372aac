//! Collects the nodes' reports, and decides why and when the job ends. No I/O, no clock.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use outrigger_transport::{Address, ConnectionId};

use super::messages::{JobShape, JobStatus, NodeReport};
use crate::failure::{Failure, FailureKind};
use crate::launch::settings::HOSTFILE;

/// A node reports every second, and counts as lost after this much silence.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
/// A reply names at most this many of the nodes that have never reported.
const NAMED_NODES: usize = 8;

/// The one place that hears from all nodes of a job. It runs on the node of pserver 0.
pub struct Coordinator {
    shape: JobShape,
    /// Where the plan puts each pserver.
    planned: Vec<Address>,
    /// The nodes that have reported, by rank.
    members: BTreeMap<usize, Member>,
    /// The node and the address of each pserver whose node has reported.
    pservers: BTreeMap<usize, (usize, String)>,
    /// The job's first failure.
    failure: Option<Failure>,
}

/// What the coordinator knows of one node.
struct Member {
    report: NodeReport,
    connection: ConnectionId,
    heard_at: Instant,
    /// Whether the node has been sent the job's failure.
    knows_failure: bool,
    /// Whether the node has been told that it may exit.
    has_left: bool,
}

/// What the coordinator needs from outside: the time, and which connections are still open.
pub struct NetworkView<'a> {
    pub now: Instant,
    pub is_open: &'a dyn Fn(ConnectionId) -> bool,
}

impl Member {
    /// Whether the node is connected, and has reported recently.
    fn is_present(&self, network: &NetworkView<'_>) -> bool {
        (network.is_open)(self.connection) && network.now - self.heard_at < SILENCE_TIMEOUT
    }

    fn name(&self) -> String {
        format!("node {} on {}", self.report.node, self.report.host)
    }
}

impl Coordinator {
    pub fn new(shape: JobShape, planned: Vec<Address>) -> Self {
        assert_eq!(planned.len(), shape.pservers, "the plan has an address for each pserver");
        Self { shape, planned, members: BTreeMap::new(), pservers: BTreeMap::new(), failure: None }
    }

    /// Takes a node's report, and returns the reply to it.
    pub fn handle(
        &mut self,
        connection: ConnectionId,
        report: NodeReport,
        network: &NetworkView<'_>,
    ) -> JobStatus {
        if let Some(problem) = self.refusal(&report, network) {
            let line = format!("node {} on {}: {problem}", report.node, report.host);
            let failure = Some(Failure::usage(line));
            return JobStatus { failure, may_leave: true, ..JobStatus::default() };
        }
        let NodeReport { node, wants_pservers, .. } = report;
        let status = report.status.clone();
        let conflict = self.record_pservers(&report);
        let heard_at = network.now;
        let member = Member { report, connection, heard_at, knows_failure: false, has_left: false };
        self.members.insert(node, member);
        if self.failure.is_none() {
            let reported = status.failure.map(|failure| self.explain(failure, network));
            self.failure = conflict.or(reported).or_else(|| self.pserver_without_node());
        }

        let has_failed = self.failure.is_some();
        self.member(node).knows_failure = has_failed;
        let all_are_informed = !has_failed || self.all(network, |member| member.knows_failure);
        let may_leave = status.is_leaving && all_are_informed;
        self.member(node).has_left = may_leave;
        self.job_status(wants_pservers, may_leave)
    }

    /// Whether no node needs the coordinator any more.
    pub fn is_done(&self, network: &NetworkView<'_>) -> bool {
        self.all(network, |member| member.has_left)
    }

    fn member(&mut self, node: usize) -> &mut Member {
        self.members.get_mut(&node).expect("the node has reported")
    }

    fn job_status(&self, wants_pservers: bool, may_leave: bool) -> JobStatus {
        let (mut finished_trainers, mut restarts) = (0usize, 0u64);
        for member in self.members.values() {
            let status = &member.report.status;
            finished_trainers = finished_trainers.saturating_add(status.finished_trainers);
            restarts = restarts.saturating_add(status.restarts);
        }
        let sends_pservers = wants_pservers && self.pservers.len() == self.shape.pservers;
        let addresses = || self.pservers.values().map(|(_, address)| address.clone()).collect();
        let missing = (0..self.shape.nodes).filter(|node| !self.members.contains_key(node));
        JobStatus {
            pservers: sends_pservers.then(addresses),
            missing_nodes: missing.take(NAMED_NODES).collect(),
            is_trained: finished_trainers == self.shape.trainers,
            restarts,
            failure: self.failure.clone(),
            may_leave,
        }
    }

    /// Whether every node passes `test`. A lost node is skipped, but one that has yet to report fails.
    fn all(&self, network: &NetworkView<'_>, test: impl Fn(&Member) -> bool) -> bool {
        self.members.len() == self.shape.nodes
            && self.members.values().all(|member| test(member) || !member.is_present(network))
    }

    /// Why the sender has no place in this job, if it has none. A launch that somebody started by
    /// mistake must not end a running job.
    fn refusal(&self, report: &NodeReport, network: &NetworkView<'_>) -> Option<String> {
        let describe = |JobShape { nodes, trainers, pservers, digest }: &JobShape| {
            format!(
                "{nodes} node(s), {trainers} trainer(s) and {pservers} pserver(s) (list {digest})"
            )
        };
        let is_in_range = report.node < self.shape.nodes
            && report.pservers.iter().all(|(index, _)| *index < self.shape.pservers);
        if report.shape != self.shape || !is_in_range {
            return Some(format!(
                "its job has {}, but the node of pserver 0 has {}; give every node the same flags and hosts",
                describe(&report.shape),
                describe(&self.shape)
            ));
        }
        let known = self.members.get(&report.node)?;
        let is_taken = known.report.incarnation != report.incarnation && known.is_present(network);
        is_taken.then(|| {
            format!(
                "{} is running already; stop that one, or give this one its own rank",
                known.name()
            )
        })
    }

    /// Notes the addresses of a node's pservers. Fails the job if another node runs one of them.
    fn record_pservers(&mut self, report: &NodeReport) -> Option<Failure> {
        for (index, address) in &report.pservers {
            let earlier = self.pservers.insert(*index, (report.node, address.clone()));
            if let Some((other, _)) = earlier
                && other != report.node
            {
                return Some(Failure::usage(format_args!(
                    "nodes {other} and {} both take pserver {index} for their own; name each host by an \
                     address that only it has",
                    report.node
                )));
            }
        }
        None
    }

    /// Fails the job if all nodes have reported, and none runs one of the pservers.
    fn pserver_without_node(&self) -> Option<Failure> {
        let all_have_reported = self.members.len() == self.shape.nodes;
        if !all_have_reported || self.pservers.len() == self.shape.pservers {
            return None;
        }
        let index = (0..self.shape.pservers).find(|index| !self.pservers.contains_key(index))?;
        Some(Failure::usage(format_args!(
            "pserver {index} is placed on {}, where no launch runs; start a task on each host, as \
             with mpirun --map-by node, or give {HOSTFILE} with only the hosts that have one",
            self.planned[index].host()
        )))
    }

    /// A process that timed out was probably waiting for a lost node, so that node is named first.
    fn explain(&self, failure: Failure, network: &NetworkView<'_>) -> Failure {
        let lost =
            self.members.values().filter(|member| !member.has_left && !member.is_present(network));
        match lost.min_by_key(|member| member.heard_at) {
            Some(lost) if failure.kind() == FailureKind::Timeout => {
                let line =
                    format!("{} was lost and did not come back; then {failure}", lost.name());
                failure.with_line(line)
            }
            _ => failure,
        }
    }
}

#[cfg(test)]
mod tests {
    use outrigger_transport::Severity;

    use super::super::messages::NodeStatus;
    use super::*;

    fn shape() -> JobShape {
        JobShape { nodes: 3, trainers: 3, pservers: 3, digest: String::new() }
    }

    fn coordinator() -> Coordinator {
        Coordinator::new(shape(), ["h0", "h1", "h2"].map(|host| Address::new(host, 7164)).into())
    }

    fn report(node: usize, failure: Option<&str>) -> NodeReport {
        let failure = failure.map(|line| Failure::new(Severity::Fatal, line));
        NodeReport {
            shape: shape(),
            node,
            host: format!("h{node}"),
            incarnation: 0,
            pservers: vec![(node, format!("a{node}"))],
            wants_pservers: true,
            status: NodeStatus { is_leaving: failure.is_some(), failure, ..NodeStatus::default() },
        }
    }

    fn send(coordinator: &mut Coordinator, report: NodeReport) -> JobStatus {
        let network = NetworkView { now: Instant::now(), is_open: &|_| true };
        coordinator.handle(ConnectionId(report.node), report, &network)
    }

    #[test]
    fn the_first_failure_stands_and_nobody_leaves_before_all_know_it() {
        let mut coordinator = coordinator();
        for (node, failure, may_leave) in [
            (1, Some("first"), false),
            (0, Some("second"), false),
            (2, None, false),
            (1, Some("first"), true),
        ] {
            let reply = send(&mut coordinator, report(node, failure));
            assert_eq!(reply.failure.unwrap().to_string(), "first");
            assert_eq!(reply.may_leave, may_leave);
        }
    }

    #[test]
    fn addresses_come_in_order_once_all_are_known() {
        let mut coordinator = coordinator();
        send(&mut coordinator, report(2, None));
        let reply = send(&mut coordinator, report(0, None));
        assert_eq!((reply.pservers, reply.missing_nodes), (None, vec![1]));
        assert_eq!(send(&mut coordinator, report(1, None)).pservers.unwrap(), ["a0", "a1", "a2"]);
    }

    #[test]
    fn a_pserver_with_two_nodes_or_none_ends_the_job() {
        for (pservers, words) in [
            (vec![(0, "a".into())], "nodes 0 and 2 both take pserver 0"),
            (vec![], "pserver 2 is placed on h2, where no launch runs"),
        ] {
            let mut coordinator = coordinator();
            send(&mut coordinator, report(0, None));
            send(&mut coordinator, report(1, None));
            let reply = send(&mut coordinator, NodeReport { pservers, ..report(2, None) });
            let failure = reply.failure.unwrap();
            assert!(failure.to_string().contains(words), "{failure}");
        }
    }
}
