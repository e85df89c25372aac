//! Expands a list of pservers into shards, and sets the terms on which they and their clients must
//! agree in the handshake.

use std::num::{NonZeroU16, NonZeroU32};

use outrigger_transport::{Address, Options, Setting};

use crate::Failure;

/// The first port of a pserver, unless the user gives another.
pub const PSERVER_PORT: u16 = 7164;

// The keys of the handshake's terms. They are on the wire, so they never change.
const DENSE_PORTS_TERM: &str = "--ports_num";
const SPARSE_PORTS_TERM: &str = "--ports_num_for_sparse";
const CHECKPOINT_URL_TERM: &str = "--checkpoint_url";
const TRAINERS_TERM: &str = "--num_gradient_servers";

const PSERVERS: Setting = Setting("pservers");
const PORT: Setting = Setting("port");
const PORTS_NUM: Setting = Setting("ports_num");

/// A job's pservers, as the user lists them.
#[derive(Clone, Debug)]
pub struct Pservers {
    /// `HOST` or `HOST:PORT` of each pserver, in the same order on every rank.
    pub entries: Vec<String>,
    /// The first port of each entry that names none.
    pub port: u16,
    pub ports: Ports,
}

/// How many shards each pserver runs. They have consecutive ports, the dense ones first.
#[derive(Clone, Copy, Debug)]
pub struct Ports {
    pub dense: NonZeroU16,
    /// Further shards, which hold the sparse tables if there are any such shards.
    pub sparse: u16,
}

/// The address of every shard of a job. Shards are numbered dense ones first.
#[derive(Debug, Default)]
pub struct Shards {
    pub dense: Vec<Address>,
    pub sparse: Vec<Address>,
    /// How many pservers run the shards.
    pub pservers: usize,
}

impl Pservers {
    pub fn shards(&self) -> Result<Shards, Failure> {
        let mut shards = Shards::default();
        for entry in &self.entries {
            shards.add_pserver(self.addresses_of(entry)?, self.ports);
        }
        Ok(shards)
    }

    /// The addresses of the shards of the pserver at `HOST` or `HOST:PORT`.
    pub(super) fn addresses_of(&self, entry: &str) -> Result<Vec<Address>, Failure> {
        let first = Address::parse_with_default_port(entry, self.port)?;
        if first.port() == 0 {
            return Err(Failure::usage(format_args!(
                "nothing listens at {first}; check {PSERVERS} and {PORT}"
            )));
        }
        let count = self.ports.count();
        first.consecutive(count).map_err(|_| {
            Failure::usage(format_args!(
                "{count} shards from {first} on pass port 65535; check {PSERVERS} and {PORTS_NUM}"
            ))
        })
    }
}

impl Ports {
    /// The number of shards of each pserver.
    pub fn count(self) -> usize {
        usize::from(self.dense.get()) + usize::from(self.sparse)
    }

    /// Has the handshake refuse a peer that was started with other numbers of ports.
    pub fn require(self, options: &mut Options) {
        options.terms.insert(DENSE_PORTS_TERM.into(), self.dense.to_string());
        options.terms.insert(SPARSE_PORTS_TERM.into(), self.sparse.to_string());
    }
}

impl Shards {
    /// Appends one pserver's shards, of which there must be `ports.count()`.
    pub fn add_pserver(&mut self, mut addresses: Vec<Address>, ports: Ports) {
        assert_eq!(addresses.len(), ports.count(), "a pserver has a shard for each port");
        self.sparse.extend(addresses.split_off(ports.dense.get().into()));
        self.dense.extend(addresses);
        self.pservers += 1;
    }
}

/// Parses `HOST:PORT`, or `HOST` for a pserver on its usual port.
pub fn pserver_address(text: &str) -> Result<Address, outrigger_transport::Error> {
    Address::parse_with_default_port(text, PSERVER_PORT)
}

/// Has the handshake refuse a peer that was started with another number of trainers.
pub fn require_trainers(options: &mut Options, trainers: NonZeroU32) {
    options.terms.insert(TRAINERS_TERM.into(), trainers.to_string());
}

/// Has the handshake refuse a peer that was started with another object store, or with none. Such
/// a job would finish with only a part of it stored.
pub fn require_checkpoint_url(options: &mut Options, url: Option<&str>) {
    options.terms.insert(CHECKPOINT_URL_TERM.into(), url.unwrap_or("unset").into());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shards(list: &str, port: u16, dense: u16, sparse: u16) -> Result<[String; 2], Failure> {
        let entries = list.split(',').map(String::from).collect();
        let ports = Ports { dense: dense.try_into().unwrap(), sparse };
        let Shards { dense, sparse, .. } = Pservers { entries, port, ports }.shards()?;
        let join = |shards: Vec<Address>| {
            shards.iter().map(Address::to_string).collect::<Vec<_>>().join(" ")
        };
        Ok([dense, sparse].map(join))
    }

    #[test]
    fn each_pserver_stands_for_consecutive_ports() {
        assert_eq!(
            shards("a,b:9000", 7164, 2, 1).unwrap(),
            ["a:7164 a:7165 b:9000 b:9001", "a:7166 b:9002"]
        );
        assert_eq!(shards("a,b:9000", 80, 1, 0).unwrap(), ["a:80 b:9000", ""]);
        assert_eq!(shards("a", 0, 1, 0).unwrap_err().status(), 2);
        assert_eq!(shards("a:65535", 7164, 2, 0).unwrap_err().status(), 2);
    }
}
