//! A peer's name and port.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::{fmt, io};

use crate::Error;

/// A host, by name or number, and a port. A name stays a name, and is looked up again for later dials.
///
/// ```
/// use outrigger_transport::Address;
///
/// let address: Address = "[::1]:7164".parse()?;
/// assert_eq!((address.host(), address.port()), ("::1", 7164));
/// assert_eq!(Address::parse_with_default_port("node7", 80)?.to_string(), "node7:80");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    /// Joins a name, or an IP address without brackets, to a port.
    pub fn new(host: impl Into<String>, port: u16) -> Self {
        Self { host: host.into(), port }
    }

    /// Parses `HOST` or `HOST:PORT`.
    pub fn parse_with_default_port(text: &str, port: u16) -> Result<Self, Error> {
        Self::parse(text, Some(port))
    }

    fn parse(text: &str, default_port: Option<u16>) -> Result<Self, Error> {
        let invalid = |reason| Error::Address { text: text.to_owned(), reason };
        let trimmed = text.trim();
        let is_bare_ipv6 = trimmed.ends_with(']') || trimmed.parse::<Ipv6Addr>().is_ok();
        let (host, port) = match trimmed.rsplit_once(':') {
            Some((host, port)) if !is_bare_ipv6 => (host, Some(port)),
            _ => (trimmed, None),
        };
        let host = host.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(host);
        let allowed = |letter: char| letter.is_ascii_alphanumeric() || ".-_:%".contains(letter);
        if host.is_empty() || !host.chars().all(allowed) {
            return Err(invalid("the host is neither a name nor an IP address"));
        }
        let port = match port {
            Some(port) => {
                port.parse().map_err(|_| invalid("the port is not a number up to 65535"))?
            }
            None => default_port.ok_or_else(|| invalid("it has no port"))?,
        };
        Ok(Self::new(host, port))
    }

    /// The name or IP address.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// This address and the addresses on the following ports, `count` in all. Port 0, which means
    /// any free port, stays 0. Fails if `count` is 0, or if the ports do not fit below 65536.
    pub fn consecutive(&self, count: usize) -> Result<Vec<Self>, Error> {
        if count == 0 || count > usize::from(u16::MAX - self.port) + 1 {
            let cause = format!("{count} ports from there on do not fit below 65536");
            let cause = io::Error::new(io::ErrorKind::InvalidInput, cause);
            return Err(Error::Listen { address: self.to_string(), cause });
        }
        let at = |port| Self::new(&self.host, if self.port == 0 { 0 } else { port });
        Ok((self.port..=u16::MAX).take(count).map(at).collect())
    }

    /// Looks the name up, and blocks meanwhile. IPv4 comes first, so that a listener and its
    /// diallers agree on `localhost`.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let mut found: Vec<_> = (self.host.as_str(), self.port).to_socket_addrs()?.collect();
        found.sort_by_key(SocketAddr::is_ipv6);
        Ok(found)
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text, None)
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let host = match address {
            // A link-local address cannot be dialled without its interface.
            SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
            _ => address.ip().to_string(),
        };
        Self::new(host, address.port())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_both_ip_families_parse_with_and_without_a_port() {
        for (text, printed) in [
            ("node7", "node7:7164"),
            (" node7:80 ", "node7:80"),
            ("10.0.0.1:1", "10.0.0.1:1"),
            ("::1", "[::1]:7164"),
            ("[::1]", "[::1]:7164"),
            ("[fe80::2]:9", "[fe80::2]:9"),
        ] {
            assert_eq!(Address::parse_with_default_port(text, 7164).unwrap().to_string(), printed);
        }
    }

    #[test]
    fn a_link_local_address_keeps_its_interface() {
        let socket: SocketAddr = "[fe80::2%1]:9".parse().unwrap();
        let address = Address::from(socket);
        assert_eq!(address.to_string(), "[fe80::2%1]:9");
        assert_eq!(address.resolve().unwrap(), [socket]);
    }

    #[test]
    fn a_bad_address_is_refused_with_its_reason() {
        for (text, reason) in [
            ("node7", "it has no port"),
            ("node7:70000", "not a number up to 65535"),
            (":80", "neither a name nor"),
            ("a\nb:80", "neither a name nor"),
        ] {
            let message = text.parse::<Address>().unwrap_err().to_string();
            assert!(message.contains(reason) && !message.contains('\n'), "{message}");
        }
    }
}
