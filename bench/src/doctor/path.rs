//! The way to a pserver, stage by stage. The first stage that fails says where the trouble is.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};
use outrigger_transport::{self as transport, Address, Disconnect, Options, blocking};

use super::{Finding, Level};
use crate::{Error, content, threads};
use outrigger_text::units;

/// Many frames, and over RDMA a one-sided transfer.
const LARGE: usize = 8 << 20;
const AT_ONCE: usize = 32;

/// What a stage saw, or what it found wrong and the remedy.
type Stage<T> = Result<(T, String), (String, String)>;

/// The findings for each pserver. A stage may take [`Options::reconnect_timeout`]. No job is disturbed.
pub fn paths(pservers: &[Address], options: &Options) -> Result<Vec<Vec<Finding>>, Error> {
    let check = |pserver| {
        let mut findings = Vec::new();
        walk(pserver, options, &mut findings);
        Ok(findings)
    };
    let groups = pservers.chunks(AT_ONCE).map(|group| threads::each(group, check));
    Ok(groups.collect::<Result<Vec<_>, _>>()?.concat())
}

fn walk(pserver: &Address, options: &Options, findings: &mut Vec<Finding>) -> Option<()> {
    let addresses = record(findings, "name", look_up(pserver, options.reconnect_timeout))?;
    let address = record(findings, "connection", connect_any(&addresses, options))?;
    let mut shard = record(findings, "handshake", shake_hands(address, options))?;
    let remedy = "a pserver that is loading a checkpoint answers later; otherwise see its log";
    record(findings, "small message", echo(&mut shard, 64, remedy))?;
    let remedy = "small messages pass, so suspect the MTU: it must be the same on both hosts and on every switch \
                  between them; try `ping -M do -s SIZE`. If it is, run `outrigger soak`";
    record(findings, "large message", echo(&mut shard, LARGE, remedy))
}

fn record<T>(findings: &mut Vec<Finding>, check: &'static str, stage: Stage<T>) -> Option<T> {
    let (value, finding) = match stage {
        Ok((value, text)) => (Some(value), Finding::ok(check, text)),
        Err((text, remedy)) => (None, Finding::new(Level::Failure, check, text, remedy)),
    };
    findings.push(finding);
    value
}

fn look_up(pserver: &Address, patience: Duration) -> Stage<Vec<SocketAddr>> {
    // A lookup cannot be cancelled, so it gets a thread that may be left behind.
    let ((sender, answer), name) = (mpsc::channel(), pserver.clone());
    let _ = thread::Builder::new().spawn(move || sender.send(name.resolve()));
    let problem = match answer.recv_timeout(patience) {
        Ok(Ok(addresses)) if !addresses.is_empty() => {
            let numbers: Vec<_> =
                addresses.iter().map(|address| address.ip().to_string()).collect();
            return Ok((addresses, numbers.join(", ")));
        }
        Ok(Ok(_)) => "it has no address".into(),
        Ok(Err(cause)) => cause.to_string(),
        Err(_) => format!("the resolver did not answer within {patience:?}"),
    };
    Err((
        problem,
        format!(
            "check its spelling, and what `getent hosts {}` says; or give its IP address",
            pserver.host()
        ),
    ))
}

/// In the order in which a trainer tries them. The first one's failure is the one to report.
fn connect_any(addresses: &[SocketAddr], options: &Options) -> Stage<SocketAddr> {
    let mut first_failure = None;
    for &address in addresses {
        let start = Instant::now();
        let cause = match connect(address, options) {
            Ok(()) => {
                return Ok((
                    address,
                    format!("{} to {address} in {}", options.transport.name(), since(start)),
                ));
            }
            Err(cause) => cause,
        };
        let remedy = match &cause {
            Disconnect::Io(cause) if cause.kind() == ErrorKind::ConnectionRefused => {
                "nothing listens there; start the pserver with that --host and --port and the same --rdma_tcp (it listens on loopback by default)"
            }
            Disconnect::Silent(_) => {
                "the host is down, or a firewall drops the packets; open the port"
            }
            Disconnect::Unavailable(_) => "mend this host's RDMA first",
            _ => "check that the host is up, and that `ip route get` finds a way to it",
        };
        first_failure.get_or_insert((format!("{address}: {cause}"), remedy.into()));
    }
    Err(first_failure.unwrap_or_default())
}

/// A channel has connected once a heartbeat has left it.
fn connect(address: SocketAddr, options: &Options) -> Result<(), Disconnect> {
    let (mut poll, mut events, start) = (Poll::new()?, Events::with_capacity(8), Instant::now());
    let mut channel = options.transport.connect(address)?;
    poll.registry().register(&mut *channel, Token(0), Interest::READABLE | Interest::WRITABLE)?;
    channel.heartbeat();
    while !channel.flush()? {
        let left = options.reconnect_timeout.checked_sub(start.elapsed());
        match poll
            .poll(&mut events, Some(left.ok_or(Disconnect::Silent(options.reconnect_timeout))?))
        {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
            _ => events.iter().for_each(|event| channel.notify(event.into())),
        }
    }
    Ok(())
}

fn shake_hands(address: SocketAddr, options: &Options) -> Stage<blocking::Client> {
    let remedy =
        "the port is open, but no pserver answers: it is frozen, or another program has the port";
    match blocking::Client::connect(&address.into(), options) {
        Ok(shard) if options.secret.is_some() => {
            Ok((shard, "the same release, job and token".into()))
        }
        Ok(shard) => Ok((shard, "the same release and job, with no token".into())),
        Err(transport::Error::Refused { reason, .. }) => {
            let (text, remedy) =
                reason.rsplit_once("; ").unwrap_or((&reason, "give both the same token"));
            Err((text.into(), remedy.into()))
        }
        Err(transport::Error::Unreachable { cause, .. }) => Err((cause, remedy.into())),
        Err(error) => Err((error.to_string(), remedy.into())),
    }
}

fn echo(shard: &mut blocking::Client, size: usize, remedy: &str) -> Stage<()> {
    let mut round_trip = || -> Result<_, Error> {
        let mut body = shard.pool().take(size)?;
        content::fill(&mut body, 0, 0);
        let start = Instant::now();
        let echoed = outrigger_pserver::echo(shard, body.freeze())?;
        Ok((since(start), echoed.len() == size && content::is_right(&echoed, 0, 0)))
    };
    let problem = match round_trip() {
        Ok((took, true)) => {
            return Ok(((), format!("{} there and back in {took}", units::size(size as u64))));
        }
        Ok((_, false)) => "it came back changed".into(),
        Err(error) => error.to_string().split("; ").next().unwrap_or_default().into(),
    };
    Err((problem, remedy.into()))
}

fn since(start: Instant) -> String {
    units::time(start.elapsed().as_secs_f64() * 1e6)
}
