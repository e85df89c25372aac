//! The transport flags of the benchmarks, which take lists and measure each entry.

use std::fmt::Display;
use std::str::FromStr;

use clap::Args;
use outrigger_cluster::Failure;
use outrigger_transport::{Encrypt, TransportKind};

use super::network::{ConnectionFlags, TransportFlags};
use super::rdma::RdmaFlags;

// The flags of `TransportFlags`, with lists in place of single values.
#[derive(Args)]
pub struct TransportListFlags {
    /// The transport, or a list of transports to measure side by side
    #[arg(long, value_name = "tcp|rdma|shm,...", default_value = "tcp")]
    rdma_tcp: DistinctList<TransportKind>,
    /// Encrypt TCP with TLS. `auto` encrypts beyond loopback, and `off,on` measures both
    #[arg(long, value_name = "on|off|auto,...", default_value = "auto")]
    encrypt: DistinctList<Encrypt>,
    #[command(flatten)]
    rdma: RdmaFlags,
}

impl ConnectionFlags<TransportListFlags> {
    /// The flags of each run, in the user's order. TCP has one run for each value of `--encrypt`.
    pub fn runs(&self) -> Result<Vec<ConnectionFlags>, Failure> {
        let TransportListFlags {
            rdma_tcp: DistinctList(kinds),
            encrypt: DistinctList(modes),
            rdma,
        } = &self.transport;
        let has_tcp = kinds.contains(&TransportKind::Tcp);
        if !has_tcp && modes.len() > 1 {
            return Err(Failure::usage(
                "only TCP can be encrypted; add tcp to --rdma_tcp, or leave --encrypt out",
            ));
        }
        let mut runs = Vec::new();
        for &rdma_tcp in kinds {
            // Without TCP the others get the flag, so that they refuse `on` when they are opened.
            let takes_flag = rdma_tcp == TransportKind::Tcp || !has_tcp;
            for &encrypt in if takes_flag { &modes[..] } else { &[Encrypt::Auto] } {
                runs.push(self.with_transport(TransportFlags {
                    rdma_tcp,
                    encrypt,
                    rdma: rdma.clone(),
                }));
            }
        }
        Ok(runs)
    }
}

/// One or more different values, written with commas between.
#[derive(Clone)]
struct DistinctList<T>(Vec<T>);

impl<T: FromStr<Err: Display> + Display + PartialEq> FromStr for DistinctList<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut values = Vec::new();
        for entry in text.split(',').map(str::trim) {
            if entry.is_empty() && text.contains(',') {
                return Err("the list has an empty entry; remove the extra comma".into());
            }
            let value = entry.parse::<T>().map_err(|error| error.to_string())?;
            if values.contains(&value) {
                return Err(format!("{value} is listed twice; give each once"));
            }
            values.push(value);
        }
        Ok(Self(values))
    }
}
