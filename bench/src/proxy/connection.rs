//! Both halves of one relayed connection.

use std::net::{Shutdown, TcpStream};

/// The two sockets of one connection that the proxy relays.
pub struct RelayedConnection {
    pub client: TcpStream,
    pub server: TcpStream,
}

impl RelayedConnection {
    /// Closes both sockets, which also ends the two threads that copy between them.
    pub fn cut(&self) {
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}
