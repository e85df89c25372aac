//! Collects the nodes' reports, and decides why and when the job ends. No I/O, no clock.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use outrigger_transport::ConnectionId;

use super::messages::{Answer, Report, Shape};
use crate::launch::cause::Cause;

/// A node reports every second.
const SILENCE: Duration = Duration::from_secs(10);
const NAMED_NODES: usize = 8;

pub struct Chair {
    shape: Shape,
    members: BTreeMap<usize, Member>,
    /// Each pserver's address, once its node has reported.
    pservers: BTreeMap<usize, (usize, String)>,
    cause: Option<Cause>,
}

struct Member {
    report: Report,
    connection: ConnectionId,
    heard_at: Instant,
    knows_cause: bool,
    has_left: bool,
}

/// The time, and which connections are still open.
pub struct Moment<'a> {
    pub now: Instant,
    pub is_open: &'a dyn Fn(ConnectionId) -> bool,
}

impl Member {
    fn is_present(&self, moment: &Moment<'_>) -> bool {
        (moment.is_open)(self.connection) && moment.now - self.heard_at < SILENCE
    }

    fn name(&self) -> String {
        format!("node {} on {}", self.report.node, self.report.host)
    }
}

impl Chair {
    pub fn new(shape: Shape) -> Self {
        Self { shape, members: BTreeMap::new(), pservers: BTreeMap::new(), cause: None }
    }

    pub fn handle(
        &mut self,
        connection: ConnectionId,
        report: Report,
        moment: &Moment<'_>,
    ) -> Answer {
        if let Some(problem) = self.refusal(&report, moment) {
            let line = format!("node {} on {}: {problem}", report.node, report.host);
            return Answer {
                cause: Some(Cause::new(2, line)),
                may_leave: true,
                ..Answer::default()
            };
        }
        let Report { node, wants_pservers, .. } = report;
        let (failure, is_leaving) = (report.state.failure.clone(), report.state.is_leaving);
        let clash = self.place_pservers(&report);
        let member = Member {
            report,
            connection,
            heard_at: moment.now,
            knows_cause: false,
            has_left: false,
        };
        self.members.insert(node, member);
        if self.cause.is_none() {
            let failure = failure.map(|failure| self.explain(failure, moment));
            self.cause = clash.or(failure).or_else(|| self.orphaned_pserver());
        }
        let knows_cause = self.cause.is_some();
        self.members.entry(node).and_modify(|member| member.knows_cause = knows_cause);
        let may_leave = is_leaving && (!knows_cause || self.all(moment, |it| it.knows_cause));
        self.members.entry(node).and_modify(|member| member.has_left = may_leave);

        let states = || self.members.values().map(|member| &member.report.state);
        let trained = states().fold(0, |sum, state| state.finished_trainers.saturating_add(sum));
        let absent = (0..self.shape.nodes).filter(|node| !self.members.contains_key(node));
        Answer {
            pservers: (wants_pservers && self.pservers.len() == self.shape.pservers)
                .then(|| self.pservers.values().map(|(_, address)| address.clone()).collect()),
            missing: absent.take(NAMED_NODES).collect(),
            is_trained: trained == self.shape.trainers,
            restarts: states().fold(0, |sum, state| state.restarts.saturating_add(sum)),
            cause: self.cause.clone(),
            may_leave,
        }
    }

    /// Whether no node needs the chair any more.
    pub fn is_done(&self, moment: &Moment<'_>) -> bool {
        self.all(moment, |member| member.has_left)
    }

    /// A node that has gone does not count, but one that has yet to come does.
    fn all(&self, moment: &Moment<'_>, test: impl Fn(&Member) -> bool) -> bool {
        self.members.len() == self.shape.nodes
            && self.members.values().all(|member| test(member) || !member.is_present(moment))
    }

    /// A stray launch must not end a running job.
    fn refusal(&self, report: &Report, moment: &Moment<'_>) -> Option<String> {
        let describe = |Shape { nodes, trainers, pservers, digest }: &Shape| {
            format!(
                "{nodes} node(s), {trainers} trainer(s) and {pservers} pserver(s) (list {digest})"
            )
        };
        let is_within = report.node < self.shape.nodes
            && report.pservers.iter().all(|(index, _)| *index < self.shape.pservers);
        if report.shape != self.shape || !is_within {
            return Some(format!(
                "its job has {}, but the node of pserver 0 has {}; give every node the same flags and hosts",
                describe(&report.shape),
                describe(&self.shape)
            ));
        }
        let holder = self.members.get(&report.node)?;
        (holder.report.id != report.id && holder.is_present(moment)).then(|| {
            format!(
                "{} is running already; stop that one, or give this one its own rank",
                holder.name()
            )
        })
    }

    fn place_pservers(&mut self, report: &Report) -> Option<Cause> {
        report.pservers.iter().find_map(|(index, address)| {
            let (other, _) = self.pservers.insert(*index, (report.node, address.clone()))?;
            let line = format!(
                "nodes {other} and {} both take pserver {index} for their own; name each host by an \
                 address that only it has",
                report.node
            );
            (other != report.node).then(|| Cause::new(2, line))
        })
    }

    fn orphaned_pserver(&self) -> Option<Cause> {
        let all_have_come = self.members.len() == self.shape.nodes;
        if !all_have_come || self.pservers.len() == self.shape.pservers {
            return None;
        }
        let index = (0..self.shape.pservers).find(|index| !self.pservers.contains_key(index))?;
        let line = format!(
            "no node is on the host of pserver {index}; start a task on each listed host, as with \
             mpirun --map-by node, or shorten the list"
        );
        Some(Cause::new(2, line))
    }

    /// Whoever gave up waiting is a victim of the node that was lost first, if one was.
    fn explain(&self, cause: Cause, moment: &Moment<'_>) -> Cause {
        let lost = self.members.values().filter(|it| !it.has_left && !it.is_present(moment));
        match lost.min_by_key(|member| member.heard_at).filter(|_| cause.is_timeout) {
            Some(lost) => Cause {
                line: format!(
                    "{} was lost and did not come back; then {}",
                    lost.name(),
                    cause.line
                ),
                ..cause
            },
            None => cause,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::State;
    use super::*;

    fn shape() -> Shape {
        Shape { nodes: 3, trainers: 3, pservers: 3, digest: String::new() }
    }

    fn report(node: usize, failure: Option<&str>) -> Report {
        let failure = failure.map(|line| Cause::new(3, line.into()));
        Report {
            shape: shape(),
            node,
            host: format!("h{node}"),
            id: 0,
            pservers: vec![(node, format!("a{node}"))],
            wants_pservers: true,
            state: State { is_leaving: failure.is_some(), failure, ..State::default() },
        }
    }

    fn ask(chair: &mut Chair, report: Report) -> Answer {
        let moment = Moment { now: Instant::now(), is_open: &|_| true };
        chair.handle(ConnectionId(report.node), report, &moment)
    }

    #[test]
    fn the_first_failure_stands_and_nobody_leaves_before_all_know_it() {
        let mut chair = Chair::new(shape());
        for (node, failure, may_leave) in [
            (1, Some("first"), false),
            (0, Some("second"), false),
            (2, None, false),
            (1, Some("first"), true),
        ] {
            let answer = ask(&mut chair, report(node, failure));
            assert_eq!((&*answer.cause.unwrap().line, answer.may_leave), ("first", may_leave));
        }
    }

    #[test]
    fn addresses_come_in_order_once_all_are_known() {
        let mut chair = Chair::new(shape());
        ask(&mut chair, report(2, None));
        let answer = ask(&mut chair, report(0, None));
        assert_eq!((answer.pservers, answer.missing), (None, vec![1]));
        assert_eq!(ask(&mut chair, report(1, None)).pservers.unwrap(), ["a0", "a1", "a2"]);
    }

    #[test]
    fn a_pserver_with_two_nodes_or_none_ends_the_job() {
        for (pservers, words) in [
            (vec![(0, "a".into())], "nodes 0 and 2 both take pserver 0"),
            (vec![], "host of pserver 2"),
        ] {
            let mut chair = Chair::new(shape());
            (0..2).for_each(|node| drop(ask(&mut chair, report(node, None))));
            let cause = ask(&mut chair, Report { pservers, ..report(2, None) }).cause.unwrap();
            assert!(cause.line.contains(words), "{cause:?}");
        }
    }
}
