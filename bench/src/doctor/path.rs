//! Checks the path to a pserver, stage by stage. The first stage that fails shows where the trouble
//! is.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};
use outrigger_transport::{
    self as transport, Address, Disconnect, Options, TransportKind, blocking,
};

use super::finding::{Finding, Level};
use crate::settings::{HOST, PORT, RDMA_DEVICES, RDMA_TCP, RDMA_TOS};
use crate::{Error, parallel, payload};
use outrigger_text::units;

/// The size of the large message. It takes many frames, and over RDMA a one-sided transfer.
const LARGE_MESSAGE_BYTES: usize = 8 << 20;
/// The number of pservers that are checked in parallel.
const PARALLEL_CHECKS: usize = 32;

/// What a stage hands to the next one, with a description of what it saw.
type StageResult<T> = Result<(T, String), StageFailure>;

/// What one stage of a path check found wrong.
#[derive(Default)]
struct StageFailure {
    text: String,
    remedy: String,
}

impl StageFailure {
    fn new(text: impl ToString, remedy: impl Into<String>) -> Self {
        Self { text: text.to_string(), remedy: remedy.into() }
    }
}

/// Returns the findings for each pserver. A stage may take up to [`Options::reconnect_timeout`].
/// The checks do not disturb a running job.
pub fn paths(pservers: &[Address], options: &Options) -> Result<Vec<Vec<Finding>>, Error> {
    let check = |pserver| {
        let mut findings = Vec::new();
        check_stages(pserver, options, &mut findings);
        Ok(findings)
    };
    let mut all = Vec::new();
    for group in pservers.chunks(PARALLEL_CHECKS) {
        all.extend(parallel::map(group, check)?);
    }
    Ok(all)
}

/// Adds a finding for each stage. Returns `None` at the first stage that fails.
fn check_stages(pserver: &Address, options: &Options, findings: &mut Vec<Finding>) -> Option<()> {
    let addresses = record(findings, "name", look_up(pserver, options.reconnect_timeout))?;
    let address = record(findings, "connection", connect_any(&addresses, options))?;
    let mut shard = record(findings, "handshake", handshake(address, options))?;
    let remedy = "a pserver that is loading a checkpoint answers later; otherwise see its log";
    record(findings, "small message", echo(&mut shard, 64, remedy))?;
    let remedy = "small messages pass, so suspect the MTU: it must be the same on both hosts and on every switch \
                  between them; try `ping -M do -s SIZE`. If it is, run `outrigger soak`";
    record(findings, "large message", echo(&mut shard, LARGE_MESSAGE_BYTES, remedy))
}

/// Adds the finding of `stage`, and returns the stage's value if it passed.
fn record<T>(findings: &mut Vec<Finding>, check: &'static str, stage: StageResult<T>) -> Option<T> {
    let (value, finding) = match stage {
        Ok((value, text)) => (Some(value), Finding::ok(check, text)),
        Err(StageFailure { text, remedy }) => {
            (None, Finding::new(Level::Failure, check, text, remedy))
        }
    };
    findings.push(finding);
    value
}

/// Resolves the pserver's host name.
fn look_up(pserver: &Address, timeout: Duration) -> StageResult<Vec<SocketAddr>> {
    // A lookup cannot be cancelled, so it gets a thread that may be left behind.
    let ((sender, answer), name) = (mpsc::channel(), pserver.clone());
    let _ = thread::Builder::new().spawn(move || sender.send(name.resolve()));
    let problem = match answer.recv_timeout(timeout) {
        Ok(Ok(addresses)) if !addresses.is_empty() => {
            let numbers: Vec<_> =
                addresses.iter().map(|address| address.ip().to_string()).collect();
            return Ok((addresses, numbers.join(", ")));
        }
        Ok(Ok(_)) => "it has no address".into(),
        Ok(Err(cause)) => cause.to_string(),
        Err(_) => format!("the resolver did not answer within {timeout:?}"),
    };
    let host = pserver.host();
    let remedy =
        format!("check its spelling, and what `getent hosts {host}` says; or give its IP address");
    Err(StageFailure { text: problem, remedy })
}

/// Dials the addresses in the order in which a trainer would. If all fail, reports the first
/// failure.
fn connect_any(addresses: &[SocketAddr], options: &Options) -> StageResult<SocketAddr> {
    let mut first_failure = None;
    for &address in addresses {
        let start = Instant::now();
        let cause = match connect(address, options) {
            Ok(is_encrypted) => {
                let kind = match (uses_rdma(options), is_encrypted) {
                    (true, _) => "encrypted tcp, for RDMA's setup,",
                    (false, true) => "encrypted tcp",
                    (false, false) => options.transport.name(),
                };
                return Ok((address, format!("{kind} to {address} in {}", format_elapsed(start))));
            }
            Err(cause) => cause,
        };
        let remedy = match &cause {
            Disconnect::Io(cause) if cause.kind() == ErrorKind::ConnectionRefused => &format!(
                "nothing listens there; start the pserver with that {HOST} and {PORT} and the same \
                     {RDMA_TCP} (it listens on loopback by default)"
            ),
            Disconnect::Silent(_) => {
                "the host is down, the pserver is frozen, or a firewall drops the packets; open the port"
            }
            Disconnect::Unavailable(_) => "choose a transport that reaches this address",
            _ => "check that the host is up, and that `ip route get` finds a way to it",
        };
        if first_failure.is_none() {
            first_failure = Some(StageFailure::new(format!("{address}: {cause}"), remedy));
        }
    }
    Err(first_failure.unwrap_or_default())
}

/// Opens a connection without a handshake. The connection is up once a heartbeat has been flushed.
/// Returns whether it is encrypted.
fn connect(address: SocketAddr, options: &Options) -> Result<bool, Disconnect> {
    let (mut poll, mut events, start) = (Poll::new()?, Events::with_capacity(8), Instant::now());
    let mut channel = options.transport.connect(address)?;
    poll.registry().register(&mut *channel, Token(0), Interest::READABLE | Interest::WRITABLE)?;
    channel.heartbeat();
    while !channel.flush()? {
        let Some(time_left) = options.reconnect_timeout.checked_sub(start.elapsed()) else {
            return Err(Disconnect::Silent(options.reconnect_timeout));
        };
        if let Err(error) = poll.poll(&mut events, Some(time_left))
            && error.kind() != ErrorKind::Interrupted
        {
            return Err(error.into());
        }
        for event in &events {
            channel.notify(event.into());
        }
    }
    Ok(channel.channel_binding().is_some())
}

fn uses_rdma(options: &Options) -> bool {
    options.transport.name() == TransportKind::Rdma.to_string()
}

/// Connects as a client would, which checks the release, the job name and the token. Over RDMA, it
/// also checks that packets pass between the two cards.
fn handshake(address: SocketAddr, options: &Options) -> StageResult<blocking::Client> {
    // Over RDMA the pserver has answered a TLS handshake already, so the fault is in the fabric.
    let remedy = if uses_rdma(options) {
        &format!(
            "the pserver answers over TCP, so the fault is in RDMA. Both logs name the port that was \
             chosen; if those two share no fabric, name others in {RDMA_DEVICES}. On RoCE, switches must \
             pass UDP port 4791 in the class of {RDMA_TOS}; on InfiniBand, both ports need one partition. \
             `ib_send_lat -d DEVICE` tests the same path"
        )
    } else {
        "the port is open, but no pserver answers: it is frozen, or another program has the port"
    };
    match blocking::Client::connect(&address.into(), options) {
        // With only its default token, the doctor also gets in where no token is asked for.
        Ok(shard) if options.secret.as_ref().is_some_and(|secret| !secret.is_default()) => {
            Ok((shard, "the same release, job and token".into()))
        }
        Ok(shard) => Ok((shard, "the same release and job".into())),
        Err(transport::Error::Refused { reason, .. }) => Err(StageFailure::new(
            reason,
            "the doctor needs the pserver's release, job name, token and network flags",
        )),
        Err(transport::Error::Unreachable { cause, .. }) => Err(StageFailure::new(cause, remedy)),
        Err(error) => Err(StageFailure::new(error, remedy)),
    }
}

/// Has the shard send `size` bytes back, and checks that they are unchanged.
fn echo(shard: &mut blocking::Client, size: usize, remedy: &str) -> StageResult<()> {
    let mut round_trip = || -> Result<_, Error> {
        let mut body = shard.pool().take(size)?;
        payload::fill(&mut body, 0, 0);
        let start = Instant::now();
        let echoed = outrigger_pserver::echo(shard, body.freeze())?;
        Ok((format_elapsed(start), echoed.len() == size && payload::is_right(&echoed, 0, 0)))
    };
    let problem = match round_trip() {
        Ok((took, true)) => {
            return Ok(((), format!("{} there and back in {took}", units::size(size as u64))));
        }
        Ok((_, false)) => "it came back changed".into(),
        Err(Error::Pserver(outrigger_pserver::Error::Transport(error))) => without_remedy(&error),
        Err(error) => error.to_string(),
    };
    Err(StageFailure::new(problem, remedy))
}

fn format_elapsed(start: Instant) -> String {
    units::time(start.elapsed().as_secs_f64() * 1e6)
}

/// Describes a failed echo without the error's general remedy, since the stage has a better one.
fn without_remedy(error: &transport::Error) -> String {
    match error {
        transport::Error::Lost { peer, cause } => format!("lost {peer}: {cause}"),
        transport::Error::TimedOut { peer, action, waited } => {
            format!("{peer} did not {action} within {waited:.1?}")
        }
        error => error.to_string(),
    }
}
