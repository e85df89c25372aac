//! Registrations, as the kernel counts them, and the errors that only RDMA has.
//!
//! A device numbers the registrations of all its users together, so run these tests one at a time.

use std::net::Ipv4Addr;
use std::thread;

use outrigger_transport::{
    Disconnect, Error, Options, Pool, TransportKind, TransportSettings, blocking,
};

use crate::case::Case;
use crate::messages::transfer;
use crate::pair::{KIB, MIB, Net, assert_pattern};
use crate::resources::kernel_objects;

/// A command prefix that limits locked memory. It also drops the capability with which root may
/// lock any amount.
fn limited_to(memlock: &str) -> [&str; 4] {
    ["prlimit", memlock, "setpriv", "--bounding-set=-ipc_lock"]
}

pub fn large_messages_make_no_new_registrations(case: &Case) {
    let mut net = Net::pair(case);
    transfer(&mut net, &[MIB], &[MIB]);
    let warm = kernel_objects("mr");
    (0..20).for_each(|_| transfer(&mut net, &[MIB], &[MIB]));
    assert_eq!(kernel_objects("mr"), warm);

    // Two new blocks get the very next numbers, so none came and went in between.
    transfer(&mut net, &[100 * KIB], &[100 * KIB]);
    let last = *warm.last().unwrap();
    let new: Vec<_> = kernel_objects("mr").difference(&warm).copied().collect();
    assert_eq!(new, [last + 1, last + 2]);
}

pub fn small_buffers_are_never_registered(case: &Case) {
    let mut net = Net::pair(case);
    let before = kernel_objects("mr").len();
    transfer(&mut net, &[256; 4096], &[256; 4096]);
    assert_eq!(kernel_objects("mr").len(), before);

    // The sender's one block, and at most one bounce buffer for each READ in flight.
    transfer(&mut net, &[MIB], &[256; 4096]);
    let added = kernel_objects("mr").len() - before;
    assert!((1..=17).contains(&added), "{added} registrations");
}

pub fn a_freed_block_loses_its_registration(case: &Case) {
    let mut net = Net::pair(case);
    let before = kernel_objects("mr");
    transfer(&mut net, &[MIB], &[MIB]);
    assert_eq!(kernel_objects("mr").len(), before.len() + 2);
    net.sides.iter_mut().for_each(|side| side.pool = Pool::new());
    assert_eq!(kernel_objects("mr"), before);
}

/// Why a dialler cannot use a server that listens on loopback, if it cannot.
fn dial_loopback(dialling: &Options, listening: &Options) -> Result<(), Error> {
    let mut server =
        blocking::Server::bind(&(Ipv4Addr::LOCALHOST.to_string() + ":0").parse()?, listening)?;
    let address = server.address().into();
    thread::scope(|scope| {
        let dialler = scope.spawn(|| blocking::Client::connect(&address, dialling).map(drop));
        while !dialler.is_finished() {
            server.receive_within(std::time::Duration::from_millis(10))?;
        }
        dialler.join().unwrap()
    })
}

pub fn an_address_that_no_device_has_serves_for_the_setup(case: &Case) {
    let options = Options::new(case.transport(), "echo");
    dial_loopback(&options, &options).unwrap();

    // This refusal comes after the token, and so over RDMA.
    let mut other_job = options.clone();
    other_job.job = "other".into();
    let refusal = dial_loopback(&other_job, &options).unwrap_err().to_string();
    assert!(refusal.contains(r#"job "", not "other""#), "{refusal}");
}

pub fn a_peer_on_tcp_is_refused_by_name(case: &Case) {
    let [rdma, tcp] = [case.transport(), TransportKind::Tcp.open().unwrap()]
        .map(|transport| Options::new(transport, "echo"));
    for (dialling, listening, expected) in [
        (&rdma, &tcp, "the listener uses tcp and the dialler rdma"),
        (&tcp, &rdma, "the listener uses rdma and the dialler tcp"),
    ] {
        let refusal = dial_loopback(dialling, listening).unwrap_err().to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }
}

pub fn an_unknown_device_is_refused_with_those_that_exist(_: &Case) {
    let mut settings = TransportSettings::default();
    settings.rdma.devices = vec!["mlx9_9".parse().unwrap()];
    let refusal = TransportKind::Rdma.open_with(&settings).unwrap_err().to_string();
    assert!(
        refusal.starts_with(r#"rdma_devices names "mlx9_9", but this host has only "#),
        "{refusal}"
    );
}

pub fn a_low_locked_memory_limit_is_named_at_once(case: &Case) {
    case.alone(&limited_to("--memlock=65536"), || {
        let text = TransportKind::Rdma.open().unwrap_err().to_string();
        let expected = "needs at least 524288 bytes of locked memory, and the limit is 65536";
        assert!(text.contains(expected) && text.contains("ulimit -l"), "{text}");
    });
}

pub fn a_low_soft_limit_on_locked_memory_is_raised(case: &Case) {
    case.alone(&limited_to("--memlock=65536:8388608"), || {
        transfer(&mut Net::pair(case), &[100 * KIB], &[100 * KIB]);
    });
}

pub fn a_body_over_the_locked_memory_limit_ends_only_its_connection(case: &Case) {
    case.alone(&limited_to("--memlock=8388608"), || {
        // The first is too much for the sender, and the second for the receiver.
        for (len, short_of_memory) in [(8 * MIB, 0), (4 * MIB, 1)] {
            let mut net = Net::pair(case);
            net.sides[0].send_pattern(1, &[len]);
            net.run_until(|sides| {
                sides[short_of_memory].end.is_some() || sides[0].send_failure.is_some()
            });
            let side = &mut net.sides[short_of_memory];
            match side.end.take().or(side.send_failure.take()) {
                Some(Disconnect::Unavailable(text)) => {
                    assert!(text.contains("the limit is 8388608"), "{text}")
                }
                other => panic!("{other:?}"),
            }
        }
        let mut net = Net::pair(case);
        net.sides[0].send_pattern(2, &[100 * KIB]);
        net.run_until(|sides| !sides[1].received.is_empty());
        assert_pattern(&net.sides[1].received[0], 2, 100 * KIB);
    });
}
