//! The flags that name a job's shards, and what a pserver and those who dial it must agree on.

use std::num::{NonZeroU16, NonZeroU32};

use clap::{ArgAction, Args};
use outrigger_transport::{Address, Options};

use outrigger_cluster::Failure;

pub const PSERVER_PORT: u16 = 7164;

#[derive(Args)]
pub struct Pservers {
    /// The pservers, in the same order on every trainer [default: one inside this process]
    #[arg(long, value_name = "HOST[:PORT],...", value_delimiter = ',', value_parser = entry)]
    #[arg(action = ArgAction::Set)]
    pub pservers: Vec<String>,
    /// The first port of each pserver that is named without one
    #[arg(long, default_value_t = PSERVER_PORT)]
    pub port: u16,
    /// The shards of each pserver, on consecutive ports
    #[arg(long, value_name = "N", default_value = "1")]
    pub ports_num: NonZeroU16,
    /// Further shards of each pserver, which hold the sparse tables
    #[arg(long, value_name = "N", default_value = "0")]
    pub ports_num_for_sparse: u16,
}

/// Shards are numbered in this order: the dense ones, and then the sparse ones.
#[derive(Debug, Default)]
pub struct Shards {
    pub dense: Vec<Address>,
    pub sparse: Vec<Address>,
}

impl Pservers {
    pub fn shards_per_pserver(&self) -> usize {
        usize::from(self.ports_num.get()) + usize::from(self.ports_num_for_sparse)
    }

    pub fn shards(&self) -> Result<Shards, Failure> {
        let count = self.shards_per_pserver();
        let expand = |entry: &String| {
            let first = Address::parse_with_default_port(entry, self.port)?;
            if first.port() == 0 {
                return Err(Failure::usage(format_args!(
                    "nothing listens at {first}; check --pservers and --port"
                )));
            }
            first.consecutive(count).map_err(|_| {
                Failure::usage(format_args!(
                    "{count} shards from {first} on pass port 65535; check --pservers and --ports_num"
                ))
            })
        };
        Ok(self.divide(self.pservers.iter().map(expand).collect::<Result<_, _>>()?))
    }

    /// Has the handshake refuse a pserver that was started with other numbers of ports.
    pub fn require_ports(&self, options: &mut Options) {
        require_ports(options, self.ports_num.get(), self.ports_num_for_sparse);
    }

    /// Of each pserver's shards, the first `--ports_num` are for dense tables.
    pub fn divide(&self, pservers: Vec<Vec<Address>>) -> Shards {
        let mut shards = Shards::default();
        for mut own in pservers {
            shards.sparse.extend(own.drain(usize::from(self.ports_num.get())..));
            shards.dense.extend(own);
        }
        shards
    }
}

/// For clap.
pub fn pserver_address(text: &str) -> Result<Address, outrigger_transport::Error> {
    Address::parse_with_default_port(text, PSERVER_PORT)
}

/// Makes the numbers of ports terms of the handshake.
pub fn require_ports(options: &mut Options, dense: u16, sparse: u16) {
    options.terms.insert("--ports_num".into(), dense.to_string());
    options.terms.insert("--ports_num_for_sparse".into(), sparse.to_string());
}

/// Makes the number of trainers a term of the handshake, which has Paddle's name for it.
pub fn require_trainers(options: &mut Options, trainers: NonZeroU32) {
    options.terms.insert("--num_gradient_servers".into(), trainers.to_string());
}

/// Only checks the text, whose port may yet come from `--port`.
fn entry(text: &str) -> Result<String, outrigger_transport::Error> {
    pserver_address(text).map(|_| text.to_owned())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        pservers: Pservers,
    }

    fn shards(flags: &str) -> Result<[String; 2], Failure> {
        let Shards { dense, sparse } = Line::parse_from(flags.split(' ')).pservers.shards()?;
        let join = |shards: Vec<Address>| {
            shards.iter().map(Address::to_string).collect::<Vec<_>>().join(" ")
        };
        Ok([dense, sparse].map(join))
    }

    #[test]
    fn each_pserver_stands_for_consecutive_ports() {
        assert_eq!(
            shards("train --pservers a,b:9000 --ports-num 2 --ports-num-for-sparse 1").unwrap(),
            ["a:7164 a:7165 b:9000 b:9001", "a:7166 b:9002"]
        );
        assert_eq!(shards("train --pservers a,b:9000 --port 80").unwrap(), ["a:80 b:9000", ""]);
        assert_eq!(shards("train --pservers a --port 0").unwrap_err().status(), 2);
        assert_eq!(shards("train --pservers a:65535 --ports-num 2").unwrap_err().status(), 2);
    }
}
