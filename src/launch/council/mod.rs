//! How the nodes of a job tell each other that it has failed or finished, and their addresses.
//!
//! The node of pserver 0 is the chair, and every node reports to it over TCP, under the job's token.
//! Training never goes through it. Without it a job still runs, unless `--nics` chooses the
//! addresses; but a failure then reaches the other nodes only when their waits run out.

mod chair;
mod messages;
mod wire;

use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use outrigger_transport::blocking::Server;
use outrigger_transport::{Address, Options, TransportKind};

use super::Flags;
use super::cause::Cause;
use super::plan::{Origin, Plan};
use super::token::Token;
use crate::flags;
use chair::Chair;
pub use messages::State;
use messages::{Answer, Report, Shape};
use outrigger_cluster::Failure;
use outrigger_cluster::threads;
use wire::Envoy;

const SERVICE: &str = "launch";
/// How long one attempt to reach the chair takes.
const ATTEMPT: Duration = Duration::from_secs(15);
/// How long trainers wait to hear that their node is not running already.
const ADMISSION: Duration = Duration::from_secs(2);
/// How long a node that is done stays, so that the others hear of it.
const PARTING: Duration = Duration::from_secs(5);
const NOTICE_PERIOD: Duration = Duration::from_secs(10);

pub enum News {
    Answer(Answer),
    /// The chair cannot be reached, and why.
    Unheard(String),
    /// It will not hear this node.
    Refused(String),
    ChairIsDone(bool),
}

/// This node's view of the others.
pub struct Council {
    /// `None` on a job's only node, or once the chair has refused this one.
    envoy: Option<Sender<State>>,
    address: Address,
    name: String,
    state: State,
    answer: Option<Answer>,
    /// What trainers dial, once that is known.
    pservers: Option<Vec<String>>,
    refusal: Option<String>,
    /// Whether this node is the chair, and others still need it.
    is_needed: bool,
    since: Instant,
    patience: Duration,
    next_notice: Instant,
    leaving_since: Option<Instant>,
}

impl Council {
    pub fn join(
        flags: &Flags,
        plan: &Plan,
        token: &Token,
        tell: impl Fn(News) + Clone + Send + 'static,
    ) -> Result<Self, Failure> {
        let known = match plan.origin {
            Origin::Interfaces if plan.place.nodes > 1 => None,
            Origin::Interfaces => {
                Some(plan.own_pservers.iter().map(|own| own.address.to_string()).collect())
            }
            _ => Some(plan.pservers.iter().map(Address::to_string).collect()),
        };
        let mut council = Self {
            envoy: None,
            address: plan.pservers[0].clone(),
            name: format!("node {} on {}", plan.place.node, plan.place.host()),
            state: State::default(),
            answer: None,
            pservers: known,
            refusal: None,
            is_needed: false,
            since: Instant::now(),
            patience: flags.given.listener.connection.reconnect_timeout,
            next_notice: Instant::now() + NOTICE_PERIOD,
            leaving_since: None,
        };
        if plan.place.nodes > 1 {
            council.address = address(flags, plan)?;
            council.start_threads(options(flags, token)?, plan, tell)?;
        }
        Ok(council)
    }

    fn start_threads(
        &mut self,
        options: Options,
        plan: &Plan,
        tell: impl Fn(News) + Clone + Send + 'static,
    ) -> Result<(), Failure> {
        let report = first_report(plan, &options);
        if plan.runs_first_pserver() {
            let own = Address::new(plan.own_pservers[0].listen.to_string(), self.address.port());
            match Server::bind(&own, &options) {
                Ok(server) => {
                    let (chair, tell) = (Chair::new(report.shape.clone()), tell.clone());
                    self.is_needed = true;
                    threads::spawn("chair", move || {
                        if let Err(error) = wire::chair(server, chair, tell) {
                            tracing::warn!("the other nodes can no longer reach this one: {error}");
                        }
                    })?;
                }
                // If this node is running already, that one will say so.
                Err(error) => {
                    let error = error.to_string().replace("--port", "--launch_port");
                    tracing::warn!("the other nodes cannot reach this one: {error}");
                }
            }
        }
        let (sender, states) = mpsc::channel();
        let envoy = Envoy { address: self.address.clone(), options, report, states };
        self.envoy = Some(sender);
        threads::spawn("envoy", move || envoy.run(tell)).map(drop)
    }

    pub fn report(&mut self, state: State) {
        if state.is_leaving {
            self.leaving_since.get_or_insert_with(Instant::now);
        }
        if let Some(envoy) = self.envoy.as_ref().filter(|_| state != self.state) {
            let _ = envoy.send(state.clone());
        }
        self.state = state;
    }

    pub fn handle(&mut self, news: News) {
        match news {
            News::Answer(mut answer) => {
                self.pservers = self.pservers.take().or(answer.pservers.take());
                // A chair that has been restarted knows less.
                answer.cause = self.cause().or(answer.cause);
                self.answer = Some(answer);
            }
            News::Unheard(_) if self.state.is_leaving || self.cause().is_some() => {}
            News::Unheard(cause) => tracing::warn!(
                "cannot reach the launch at {}: {cause}; until then the nodes do not hear of each \
                 other's failures",
                self.address
            ),
            News::Refused(reason) => (self.envoy, self.refusal) = (None, Some(reason)),
            News::ChairIsDone(is_done) => self.is_needed = !is_done,
        }
    }

    /// What trainers dial, once they may start.
    pub fn pservers(&self) -> Option<&[String]> {
        let is_admitted = self.envoy.is_none() || self.answer.is_some();
        self.pservers.as_deref().filter(|_| is_admitted || self.since.elapsed() >= ADMISSION)
    }

    /// A cause, if the pservers' addresses will not come.
    pub fn overdue(&mut self) -> Option<Cause> {
        if self.pservers.is_some() {
            return None;
        }
        if let Some(refusal) = &self.refusal {
            return Some(Cause::new(2, format!("{}: {refusal}", self.name)));
        }
        let awaited = match &self.answer {
            Some(answer) => format!("node(s) {}", flags::list(&answer.missing)),
            None => format!("the launch at {}", self.address),
        };
        let (now, waited) = (Instant::now(), self.since.elapsed());
        let wait = format!("waited {waited:.0?} for {awaited} to give the pservers' addresses");
        if now >= self.next_notice {
            self.next_notice = now + NOTICE_PERIOD;
            tracing::warn!("{wait}");
        }
        let line = format!("{}: {wait}; start every node, or raise --reconnect_timeout", self.name);
        (waited >= self.patience).then(|| Cause::new(1, line))
    }

    /// Why the job ends, in the chair's view.
    pub fn cause(&self) -> Option<Cause> {
        self.answer.as_ref()?.cause.clone()
    }

    /// Whether the trainers of all nodes have finished.
    pub fn is_trained(&self) -> bool {
        self.answer.as_ref().is_some_and(|answer| answer.is_trained)
    }

    pub fn restarts(&self) -> u64 {
        self.answer.as_ref().map_or(0, |answer| answer.restarts)
    }

    pub fn may_leave(&self) -> bool {
        let is_heard = self.envoy.is_none() || self.answer.as_ref().is_some_and(|it| it.may_leave);
        (is_heard && !self.is_needed)
            || self.leaving_since.is_some_and(|at| at.elapsed() >= PARTING)
    }
}

fn address(flags: &Flags, plan: &Plan) -> Result<Address, Failure> {
    let host = plan.pservers[0].host();
    let last =
        plan.pservers.iter().filter(|pserver| pserver.host() == host).map(Address::port).max();
    let next = usize::from(last.unwrap_or_default()) + flags.given.pservers.config().ports.count();
    let port = flags.launch_port.map(u16::from).or(next.try_into().ok());
    let port =
        port.ok_or_else(|| Failure::usage("no port follows the pservers'; give --launch_port"))?;
    Ok(Address::new(host, port))
}

fn options(flags: &Flags, token: &Token) -> Result<Options, Failure> {
    let listener = &flags.given.listener;
    let mut options = Options::new(TransportKind::Tcp.open()?, SERVICE);
    options.job.clone_from(&listener.connection.job_name);
    (options.secret, options.insecure) = (token.secret(), listener.insecure);
    (options.reconnect_timeout, options.spin) = (ATTEMPT, Duration::ZERO);
    Ok(options)
}

fn first_report(plan: &Plan, options: &Options) -> Report {
    let list: Vec<_> = plan.pservers.iter().map(Address::to_string).collect();
    let digest = blake3::hash(list.join(",").as_bytes()).to_hex()[..8].to_owned();
    Report {
        shape: Shape {
            nodes: plan.place.nodes,
            trainers: plan.trainers,
            pservers: list.len(),
            digest,
        },
        node: plan.place.node,
        host: plan.place.host(),
        id: options.incarnation,
        pservers: plan
            .own_pservers
            .iter()
            .map(|own| (own.index, own.address.to_string()))
            .collect(),
        wants_pservers: plan.origin == Origin::Interfaces,
        state: State::default(),
    }
}
