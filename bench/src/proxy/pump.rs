//! The proxy's sockets and threads.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::Direction;
use super::pair::Pair;
use super::traps::{Fate, Traps};

pub const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const CHUNK_BYTES: usize = 64 << 10;
/// Out of descriptors, accepting fails at once and again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

/// Returns once the traps are closed and every connection has ended.
pub fn accept(listener: &TcpListener, server: SocketAddr, traps: &Traps) {
    thread::scope(|scope| {
        for client in listener.incoming().take_while(|_| !traps.is_closed()) {
            let spawn = |client| {
                thread::Builder::new().spawn_scoped(scope, move || relay(client, server, traps))
            };
            if client.and_then(spawn).is_err() {
                thread::sleep(ACCEPT_PAUSE);
            }
        }
    });
}

/// After an error the client sees its connection close, and that is all there is to report.
fn relay(client: TcpStream, address: SocketAddr, traps: &Traps) -> io::Result<()> {
    let server = TcpStream::connect_timeout(&address, DIAL_TIMEOUT)?;
    // Dialling a dead local port can join a socket to itself, which would keep the server out.
    if server.local_addr()? == address {
        return Ok(());
    }
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let pair = Arc::new(Pair { client, server });
    traps.admit(&pair);
    let run = |direction| pump(&pair, direction, traps).unwrap_or_else(|_| pair.cut());
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || run(Direction::ToClient))?;
        run(Direction::ToServer);
        Ok(())
    })
}

fn pump(pair: &Arc<Pair>, direction: Direction, traps: &Traps) -> io::Result<()> {
    let (mut from, mut to) = match direction {
        Direction::ToServer => (&pair.client, &pair.server),
        Direction::ToClient => (&pair.server, &pair.client),
    };
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let read = match from.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            read => read,
        };
        let chunk = &mut buffer[..*read.as_ref().unwrap_or(&0)];
        match traps.judge(pair, direction, chunk) {
            Fate::Swallowed => {
                let _ = io::copy(&mut from, &mut io::sink());
                return Ok(());
            }
            _ if read? == 0 => return to.shutdown(Shutdown::Write),
            Fate::Passes => to.write_all(chunk)?,
            Fate::Struck { id, cut_at } => {
                let start = Instant::now();
                let written = to.write_all(&chunk[..cut_at.unwrap_or(chunk.len())]);
                traps.settle(id, written.is_ok().then_some(start));
                written?;
                if cut_at.is_some() {
                    pair.cut();
                    return Ok(());
                }
            }
        }
    }
}
