//! The Unix sockets beside the shared memory: their names, and what passes through them.
//!
//! The names are abstract, so they belong to a network namespace as TCP's ports do, and a kill leaves
//! no file behind. Such a name has no permissions, so both ends check the other's user.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr as UnixAddress;

use mio::net::UnixStream;
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// The name of the socket that stands for a loopback address.
pub fn name_of(address: SocketAddr) -> io::Result<UnixAddress> {
    let ip = address.ip().to_canonical();
    if !ip.is_loopback() {
        let problem = format!(
            "shared memory reaches only this host, at a loopback address, which {ip} is not"
        );
        return Err(io::Error::new(ErrorKind::AddrNotAvailable, problem));
    }
    UnixAddress::from_abstract_name(format!("outrigger/{}", SocketAddr::new(ip, address.port())))
}

/// Fails unless the other end runs as the same user as this process.
pub fn check_same_user(socket: &UnixStream) -> io::Result<()> {
    let (theirs, ours) = (net::sockopt::socket_peercred(socket)?.uid, rustix::process::geteuid());
    if theirs == ours {
        return Ok(());
    }
    let (theirs, ours) = (theirs.as_raw(), ours.as_raw());
    let problem = format!(
        "the peer runs as user {theirs}, and memory is shared only within user {ours}; run both as one user, or use TCP"
    );
    Err(io::Error::new(ErrorKind::PermissionDenied, problem))
}

/// Sends the connection's memory file, with one byte.
pub fn send_memory(socket: &UnixStream, file: impl AsFd) -> io::Result<()> {
    let (files, mut space) =
        ([file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&files)), "there is room for one file");
    net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SEND_FLAGS)?;
    Ok(())
}

/// The dialler's memory file, or `None` if it has not arrived yet.
pub fn receive_memory(socket: &UnixStream) -> io::Result<Option<OwnedFd>> {
    check_same_user(socket)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    match net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags) {
        Err(Errno::AGAIN) => return Ok(None),
        result => result?,
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let missing = || io::Error::new(ErrorKind::InvalidData, "the peer brought no shared memory");
    file.map(Some).ok_or_else(missing)
}

/// Gives the other end an event. If that fails, the other end has either left, or has yet to take
/// earlier wake-ups.
pub fn wake(socket: &UnixStream) {
    let _ = net::send(socket, &[0], SEND_FLAGS);
}

/// Takes the waiting wake-ups, and returns whether the other end has left. An honest peer sends one
/// for each request, so a single call takes them all.
pub fn take_wake_ups(socket: &UnixStream) -> bool {
    match net::recv(socket, &mut [0; 256], RecvFlags::DONTWAIT) {
        Ok((len, _)) => len == 0,
        Err(errno) => ![Errno::AGAIN, Errno::INTR].contains(&errno),
    }
}
