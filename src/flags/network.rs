//! The flags of every command that connects or listens.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, iter};

use clap::Args;
use outrigger_transport::{Address, Options, Secret, TransportKind};

use super::{flag, interface_addresses, seconds};
use outrigger_cluster::Failure;

/// The token is never a flag's value, since every user of a host can read command lines.
pub const TOKEN_VARIABLE: &str = "OUTRIGGER_TOKEN";
const MAX_TOKEN_BYTES: usize = 4096;

#[derive(Args)]
#[command(next_help_heading = "Network")]
pub struct Connection {
    /// The transport. There is no fall-back from one to the other
    #[arg(long, value_name = "tcp|rdma", default_value = "tcp")]
    pub rdma_tcp: TransportKind,
    /// How long a peer may stay away before it is given up
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    pub reconnect_timeout: Duration,
    /// How long to look for a quick answer before sleeping; 0 never spins
    #[arg(long, value_name = "MICROSECONDS", default_value = "500")]
    pub spin_us: u16,
    /// Refuse peers that give another name
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub job_name: String,
    /// A file with the token that all peers must hold [default: $OUTRIGGER_TOKEN]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
}

impl Connection {
    /// Opens the transport and reads the token.
    pub fn options(&self, service: &str) -> Result<Options, Failure> {
        let mut options = Options::new(self.rdma_tcp.open()?, service);
        options.job.clone_from(&self.job_name);
        options.reconnect_timeout = self.reconnect_timeout;
        options.spin = Duration::from_micros(self.spin_us.into());
        options.secret = self.token()?.map(Secret::new);
        Ok(options)
    }

    /// That of `--token_file`, or else of the environment.
    pub fn token(&self) -> Result<Option<Vec<u8>>, Failure> {
        find_token(self.token_file.as_deref())
    }

    /// These flags but the token's, for a process that we start.
    pub fn for_child(&self) -> [OsString; 4] {
        [
            flag("rdma_tcp", self.rdma_tcp),
            flag("reconnect_timeout", self.reconnect_timeout.as_secs_f64()),
            flag("spin_us", self.spin_us),
            flag("job_name", &self.job_name),
        ]
    }
}

#[derive(Args)]
#[command(next_help_heading = "Network")]
pub struct Listener {
    /// The address to listen on [default: loopback; with RDMA, the first device's]
    #[arg(long)]
    pub host: Option<String>,
    /// Listen on the address of each of these interfaces; empty for all addresses
    #[arg(long, value_name = "NAME,...", conflicts_with = "host")]
    pub nics: Option<String>,
    /// Listen beyond loopback without a token, and so trust whoever can connect. Metrics then
    /// need none, even if the job has one
    #[arg(long)]
    pub insecure: bool,
    #[command(flatten)]
    pub connection: Connection,
}

impl Listener {
    /// Where to listen, and whom to accept there.
    pub fn open(&self, service: &str, port: u16) -> Result<(Address, Options), Failure> {
        let mut options = self.connection.options(service)?;
        Ok((self.place(port, &mut options)?, options))
    }

    /// The first address. The others, and `--insecure`, go into `options`.
    pub fn place(&self, port: u16, options: &mut Options) -> Result<Address, Failure> {
        options.insecure = self.insecure;
        let first = match (&self.nics, &self.host) {
            (Some(nics), _) => {
                options.more_hosts = interface_addresses(nics)?;
                options.more_hosts.remove(0)
            }
            (None, None) => options.transport.local_host()?,
            (None, Some(host)) => {
                let address = Address::parse_with_default_port(host, port).ok();
                return address.filter(|address| address.port() == port).ok_or_else(|| {
                    Failure::usage(format_args!(
                        "--host {host:?} is neither a name nor an IP address; a port goes in --port"
                    ))
                });
            }
        };
        Ok(Address::new(first.to_string(), port))
    }
}

/// A server's first address, and its others.
pub fn every_address(first: SocketAddr, options: &Options) -> impl Iterator<Item = SocketAddr> {
    let others = options.more_hosts.iter().map(move |&host| SocketAddr::new(host, first.port()));
    iter::once(first).chain(others)
}

/// The token in `file`, or else in the environment.
pub fn find_token(file: Option<&Path>) -> Result<Option<Vec<u8>>, Failure> {
    match (file, env::var_os(TOKEN_VARIABLE)) {
        (Some(path), _) => trimmed(&read_token(path)?, &path.display().to_string()).map(Some),
        (None, Some(token)) => trimmed(token.as_encoded_bytes(), TOKEN_VARIABLE).map(Some),
        (None, None) => Ok(None),
    }
}

fn read_token(path: &Path) -> Result<Vec<u8>, Failure> {
    let mut token = Vec::new();
    let limit = MAX_TOKEN_BYTES as u64 + 1;
    match File::open(path).and_then(|file| file.take(limit).read_to_end(&mut token)) {
        Ok(_) => Ok(token),
        Err(cause) => Err(Failure::usage(format_args!(
            "cannot read {}: {cause}; check --token_file",
            path.display()
        ))),
    }
}

/// Space around the token is dropped, so that a file and `$(cat file)` agree.
fn trimmed(token: &[u8], source: &str) -> Result<Vec<u8>, Failure> {
    let problem = match token.trim_ascii() {
        _ if token.len() > MAX_TOKEN_BYTES => format!("is longer than {MAX_TOKEN_BYTES} bytes"),
        [] => "is empty".to_owned(),
        token => return Ok(token.to_vec()),
    };
    Err(Failure::usage(format_args!(
        "the token in {source} {problem}; make one with `outrigger token`"
    )))
}
