//! Measures throughput with streams of messages between one server and any number of clients.

mod streams;

use std::time::{Duration, Instant};

use outrigger_transport::{Address, Options};
use serde::{Deserialize, Serialize};

use crate::protocol::{
    BurstRequest, BurstResult, ControlReply, ControlRequest, StreamConfig, StreamDirection,
};
use crate::{Client, Error, Machine, Stopper, Timing};
pub(crate) use streams::Streams;

/// The result of the throughput test for one message size. It counts only the bodies that the
/// receivers confirmed, and no heads or frame headers.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ThroughputResult {
    /// The bytes in each message's body.
    pub size: u64,
    /// The number of messages that arrived, over all streams.
    pub messages: u64,
    /// The time from the first send until the last confirmation.
    pub seconds: f64,
    /// The rate in one direction. If both directions ran, this is their mean.
    pub bytes_per_second: f64,
    /// The same rate in messages.
    pub messages_per_second: f64,
    /// The rate of each stream to the server, client by client.
    pub send_bytes_per_second: Vec<f64>,
    /// The rate of each stream from the server, client by client.
    pub receive_bytes_per_second: Vec<f64>,
    /// The CPU time that all clients' processes spent for each 10⁹ bytes, in either direction.
    pub client_cpu_seconds_per_gigabyte: f64,
    /// The CPU time that the server's process spent for each 10⁹ bytes.
    pub server_cpu_seconds_per_gigabyte: f64,
}

/// A throughput test with its open connections, which are reused from one message size to the next.
pub struct ThroughputTest {
    /// The control connection to the server, over which its CPU time is read.
    server: Client,
    config: StreamConfig,
    clients: StreamClients,
}

/// Where the client ends of the streams run.
enum StreamClients {
    /// In this process.
    Local(Streams),
    /// In other bench servers, each reached over a control connection.
    Remote(Vec<Client>),
}

impl ThroughputTest {
    /// The most streams that one client may have in each direction.
    pub const MAX_STREAMS: usize = streams::MAX_STREAMS;

    /// Opens `streams` connections to `server` in each direction of `flow`, spread over the
    /// server's ports. If `clients` is empty, this process opens them. Otherwise the bench server
    /// at each of those addresses does.
    pub fn connect(
        server: &Address,
        clients: &[Address],
        streams: usize,
        flow: StreamDirection,
        options: &Options,
        stopper: &Stopper,
    ) -> Result<Self, Error> {
        let connect = |address| Client::connect(address, options, stopper);
        let control = connect(server)?;
        // A server with one port may be behind a proxy, so use the port that was dialled.
        let ports = if control.ports().len() > 1 { control.ports() } else { &[server.port()] };
        let config =
            StreamConfig { host: server.host().into(), ports: ports.into(), streams, flow };
        let clients = match clients {
            [] => StreamClients::Local(Streams::connect(&config, options, stopper)?),
            _ => StreamClients::Remote(clients.iter().map(connect).collect::<Result<_, _>>()?),
        };
        Ok(Self { server: control, config, clients })
    }

    /// The server's host, followed by the hosts of any remote clients.
    pub fn far_ends(&self) -> Vec<Machine> {
        let mut machines = vec![self.server.far_end().clone()];
        if let StreamClients::Remote(clients) = &self.clients {
            machines.extend(clients.iter().map(|client| client.far_end().clone()));
        }
        machines
    }

    /// Fails if the server does not take messages of this size.
    pub fn check_size(&self, size: u64) -> Result<(), Error> {
        self.server.check_size(size)
    }

    /// Measures messages of `size` bytes, with every queue kept full. One clock runs from before
    /// the first send until the last confirmation. So bytes that only reached a buffer never count,
    /// and the rates of streams that took turns are not added up.
    pub fn measure(&mut self, size: u64, timing: Timing) -> Result<ThroughputResult, Error> {
        self.check_size(size)?;
        self.burst(size, timing.warm_up)?;
        let server_cpu_before = self.server.status()?.cpu_seconds;
        let start = Instant::now();
        let BurstResult { sent, received, cpu_seconds } = self.burst(size, timing.duration)?;
        let seconds = start.elapsed().as_secs_f64();
        let server_cpu = self.server.status()?.cpu_seconds - server_cpu_before;

        let messages =
            sent.iter().chain(&received).fold(0u64, |sum, &each| sum.saturating_add(each));
        let directions = if self.config.flow == StreamDirection::Both { 2.0 } else { 1.0 };
        let rate = |messages: u64| messages as f64 * size as f64 / seconds;
        let gigabytes = messages as f64 * size as f64 / 1e9;
        let per_gigabyte = |cpu: f64| if gigabytes > 0.0 { cpu / gigabytes } else { 0.0 };
        Ok(ThroughputResult {
            size,
            messages,
            seconds,
            bytes_per_second: rate(messages) / directions,
            messages_per_second: messages as f64 / seconds / directions,
            send_bytes_per_second: sent.into_iter().map(rate).collect(),
            receive_bytes_per_second: received.into_iter().map(rate).collect(),
            client_cpu_seconds_per_gigabyte: per_gigabyte(cpu_seconds),
            server_cpu_seconds_per_gigabyte: per_gigabyte(server_cpu),
        })
    }

    fn burst(&mut self, size: u64, duration: Duration) -> Result<BurstResult, Error> {
        let clients = match &mut self.clients {
            StreamClients::Local(streams) => return streams.burst(size, duration),
            StreamClients::Remote(clients) => clients,
        };
        let mut config = self.config.clone();
        for client in clients.iter_mut() {
            client.send_control(&ControlRequest::Burst(BurstRequest {
                config: config.clone(),
                size,
                duration,
            }))?;
            config.skip_used_ports();
        }
        let (mut total, due) = (BurstResult::default(), Instant::now() + duration);
        for client in clients {
            let ControlReply::BurstDone(result) = client.receive_control(due)? else {
                return Err(client.protocol_error("did not report its streams"));
            };
            total.sent.extend(result.sent);
            total.received.extend(result.received);
            total.cpu_seconds += result.cpu_seconds;
        }
        Ok(total)
    }
}
