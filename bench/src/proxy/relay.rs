//! The proxy's sockets and threads.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::connection::RelayedConnection;
use super::fault::Direction;
use super::table::{ChunkAction, FaultTable};

pub const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const CHUNK_BYTES: usize = 64 << 10;
/// The pause after a failed accept. A process that is out of descriptors would otherwise spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

/// Relays every connection to `server`. Returns once `table` is closed and all connections have
/// ended.
pub fn accept(listener: &TcpListener, server: SocketAddr, table: &FaultTable) {
    thread::scope(|scope| {
        for client in listener.incoming().take_while(|_| !table.is_closed()) {
            let spawn = |client| {
                thread::Builder::new().spawn_scoped(scope, move || relay(client, server, table))
            };
            if client.and_then(spawn).is_err() {
                thread::sleep(ACCEPT_PAUSE);
            }
        }
    });
}

/// Relays one connection until it ends. An error needs no report: the client sees its connection
/// close.
fn relay(client: TcpStream, address: SocketAddr, table: &FaultTable) -> io::Result<()> {
    let server = TcpStream::connect_timeout(&address, DIAL_TIMEOUT)?;
    // Dialling a dead local port can join a socket to itself, which would keep the server out.
    if server.local_addr()? == address {
        return Ok(());
    }
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let connection = Arc::new(RelayedConnection { client, server });
    table.add_connection(&connection);
    let run = |direction| {
        if copy_chunks(&connection, direction, table).is_err() {
            connection.cut();
        }
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || run(Direction::ToClient))?;
        run(Direction::ToServer);
        Ok(())
    })
}

/// Copies one direction of a connection, chunk by chunk, and applies the active faults.
fn copy_chunks(
    connection: &Arc<RelayedConnection>,
    direction: Direction,
    table: &FaultTable,
) -> io::Result<()> {
    let (mut from, mut to) = match direction {
        Direction::ToServer => (&connection.client, &connection.server),
        Direction::ToClient => (&connection.server, &connection.client),
    };
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let read = match from.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            read => read,
        };
        // A failed read becomes an empty chunk, so that a stall or a swallow hides the failure too.
        let chunk = &mut buffer[..*read.as_ref().unwrap_or(&0)];
        let action = table.apply(connection, direction, chunk);
        if action != ChunkAction::Discard && read? == 0 {
            return to.shutdown(Shutdown::Write);
        }
        match action {
            ChunkAction::Discard => {
                let _ = io::copy(&mut from, &mut io::sink());
                return Ok(());
            }
            ChunkAction::Forward => to.write_all(chunk)?,
            ChunkAction::ForwardFaulty { id, cut_at } => {
                let start = Instant::now();
                let written = to.write_all(&chunk[..cut_at.unwrap_or(chunk.len())]);
                table.confirm(id, written.is_ok().then_some(start));
                written?;
                if cut_at.is_some() {
                    connection.cut();
                    return Ok(());
                }
            }
        }
    }
}
