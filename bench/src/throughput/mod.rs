//! Streams of messages between one server and any number of clients.

mod streams;

use std::time::{Duration, Instant};

use outrigger_transport::{Address, Options};
use serde::{Deserialize, Serialize};

use crate::protocol::{Answer, Ask, Burst, Flow, Moved, Route};
use crate::{Client, Error, Machine, Stopper, Timing};
pub(crate) use streams::Streams;

/// What the receivers confirmed that they had checked. Only bodies count, not heads or frames.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Throughput {
    /// The bytes in each message's body.
    pub size: u64,
    /// How many arrived, over all streams.
    pub messages: u64,
    /// From the first send until the last confirmation.
    pub seconds: f64,
    /// One way. With both directions, their mean.
    pub bytes_per_second: f64,
    /// The same rate in messages.
    pub messages_per_second: f64,
    /// Each stream to the server, client by client.
    pub send_bytes_per_second: Vec<f64>,
    /// Each stream from it.
    pub receive_bytes_per_second: Vec<f64>,
    /// What all clients' processes spent on 10⁹ bytes, whichever way those went.
    pub client_cpu_seconds_per_gigabyte: f64,
    /// The same for the server.
    pub server_cpu_seconds_per_gigabyte: f64,
}

/// The connections of a throughput test, kept from one size to the next.
pub struct Load {
    server: Client,
    route: Route,
    clients: Clients,
}

enum Clients {
    Here(Streams),
    /// Other servers, which act as clients on our word.
    There(Vec<Client>),
}

impl Load {
    /// The most streams of one client, each way.
    pub const MAX_STREAMS: usize = streams::MAX_STREAMS;

    /// Opens `streams` connections each way to `server`: from here, or else from the server at each
    /// of `clients`. They spread over its ports.
    pub fn connect(
        server: &Address,
        clients: &[Address],
        streams: usize,
        flow: Flow,
        options: &Options,
        stopper: &Stopper,
    ) -> Result<Self, Error> {
        let connect = |address| Client::connect(address, options, stopper);
        let watcher = connect(server)?;
        // A lone port may lie behind a relay, and so differ from the one that we dialled.
        let ports = if watcher.ports().len() > 1 { watcher.ports() } else { &[server.port()] };
        let route = Route { host: server.host().into(), ports: ports.into(), streams, flow };
        let clients = match clients {
            [] => Clients::Here(Streams::connect(&route, options, stopper)?),
            _ => Clients::There(clients.iter().map(connect).collect::<Result<_, _>>()?),
        };
        Ok(Self { server: watcher, route, clients })
    }

    /// The server's host, and then those of the other clients.
    pub fn far_ends(&self) -> Vec<Machine> {
        let clients = if let Clients::There(clients) = &self.clients { &clients[..] } else { &[] };
        [&self.server].into_iter().chain(clients).map(|client| client.far_end().clone()).collect()
    }

    /// As [`Client::check_size`].
    pub fn check_size(&self, size: u64) -> Result<(), Error> {
        self.server.check_size(size)
    }

    /// Keeps every queue full. One clock runs from when nothing is in flight until nothing is again,
    /// so bytes that only reached a buffer never count, and streams that took turns do not add up.
    pub fn measure(&mut self, size: u64, timing: Timing) -> Result<Throughput, Error> {
        self.check_size(size)?;
        self.burst(size, timing.warm_up)?;
        let server_cpu_before = self.server.status()?.cpu_seconds;
        let start = Instant::now();
        let Moved { sent, received, cpu_seconds } = self.burst(size, timing.duration)?;
        let seconds = start.elapsed().as_secs_f64();
        let server_cpu = self.server.status()?.cpu_seconds - server_cpu_before;

        let messages =
            sent.iter().chain(&received).fold(0u64, |sum, &each| sum.saturating_add(each));
        let ways = if self.route.flow == Flow::Both { 2.0 } else { 1.0 };
        let rate = |messages: u64| messages as f64 * size as f64 / seconds;
        let gigabytes = messages as f64 * size as f64 / 1e9;
        let per_gigabyte = |cpu: f64| if gigabytes > 0.0 { cpu / gigabytes } else { 0.0 };
        Ok(Throughput {
            size,
            messages,
            seconds,
            bytes_per_second: rate(messages) / ways,
            messages_per_second: messages as f64 / seconds / ways,
            send_bytes_per_second: sent.into_iter().map(rate).collect(),
            receive_bytes_per_second: received.into_iter().map(rate).collect(),
            client_cpu_seconds_per_gigabyte: per_gigabyte(cpu_seconds),
            server_cpu_seconds_per_gigabyte: per_gigabyte(server_cpu),
        })
    }

    fn burst(&mut self, size: u64, duration: Duration) -> Result<Moved, Error> {
        let clients = match &mut self.clients {
            Clients::Here(streams) => return streams.burst(size, duration),
            Clients::There(clients) => clients,
        };
        let mut route = self.route.clone();
        for client in clients.iter_mut() {
            client.ask(&Ask::Burst(Burst { route: route.clone(), size, duration }))?;
            route.skip_used_ports();
        }
        let (mut total, due) = (Moved::default(), Instant::now() + duration);
        for client in clients {
            let Answer::Moved(moved) = client.answer(due)? else {
                return Err(client.misbehaved("did not report its streams"));
            };
            total.sent.extend(moved.sent);
            total.received.extend(moved.received);
            total.cpu_seconds += moved.cpu_seconds;
        }
        Ok(total)
    }
}
