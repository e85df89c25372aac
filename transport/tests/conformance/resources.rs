//! What connections take from the process and the kernel, and that they give it back.

use std::collections::BTreeSet;
use std::process::Command;

use outrigger_transport::{Message, Pool};

use crate::case::Case;
use crate::pair::{KIB, Net, assert_pattern, message};

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The kernel's ids for this thread's RDMA objects of one kind, such as `mr`. The kernel counts ids
/// up, so an object that was made again has a new id.
pub fn kernel_objects(kind: &str) -> BTreeSet<u64> {
    let thread = std::fs::read_link("/proc/thread-self").unwrap();
    let arguments = ["resource", "show", kind, "pid"];
    let output = Command::new("rdma").args(arguments).args(thread.file_name()).output();
    let output = output.expect("iproute2's `rdma` is on the PATH");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let key = match kind {
        "qp" => "lqpn".into(),
        _ => format!("{}n", kind.replace('_', "-")),
    };
    let number = |line: &str| {
        line.split(' ').skip_while(|word| *word != key).nth(1).expect(line).parse().unwrap()
    };
    String::from_utf8(output.stdout).unwrap().lines().map(number).collect()
}

pub fn nothing_leaks_in_200_reconnections(case: &Case) {
    case.alone(&[], || {
        let count_resources = || {
            let kinds = ["mr", "pd", "cq", "qp", "cm_id"].into_iter();
            let objects = kinds.filter(|_| case.transport().name() == "rdma");
            let objects = objects.map(|kind| (kind, kernel_objects(kind).len()));
            objects.chain([("descriptors", descriptors())]).collect::<Vec<_>>()
        };
        let (mut net, pool) = (Net::new(), Pool::new());
        let mut listener = net.listen(case);
        let mut after_the_first = Vec::new();
        for round in 0..=200 {
            net.join(case, &mut *listener);
            net.sides[1].pool = pool.clone();
            net.sides[0].send(message(&pool, round, &[20 * KIB]));
            net.run_until(|sides| sides[0].flushed && !sides[1].received.is_empty());
            assert_pattern(&net.sides[1].received[0], round, 20 * KIB);
            let while_open = (round == 1).then(count_resources);
            // Half of the connections end with a message on its way.
            if round % 2 == 1 {
                net.sides[1].send(message(&pool, round, &[20 * KIB]));
                net.run_until(|_| true);
            }
            net.close_last();
            net.run_until(|sides| sides[0].end.is_some());
            net.close_last();
            if round == 0 {
                after_the_first = count_resources();
            }
            // The counts must rise while a connection is open, or they prove nothing. The domain is
            // shared, and only iWARP has identifiers.
            for ((kind, open), (_, closed)) in while_open.iter().flatten().zip(&after_the_first) {
                assert!(
                    open > closed || ["pd", "cm_id"].contains(kind),
                    "{kind}: {open} open, {closed} closed"
                );
            }
        }
        assert_eq!(count_resources(), after_the_first);
        assert!(pool.allocated_bytes() <= 4 * 20 * KIB, "{pool:?}");
    });
}

/// Both ends are in this process, so it holds two hundred channels.
pub fn a_hundred_connections_fit_in_1024_files(case: &Case) {
    case.alone(&["prlimit", "--nofile=1024"], || {
        let mut net = Net::new();
        let mut listener = net.listen(case);
        let before = descriptors();
        (0..100).for_each(|_| net.join(case, &mut *listener));
        // Two for each channel, and a few that they share.
        assert!(descriptors() - before <= 2 * 200 + 16, "{} descriptors", descriptors() - before);

        let shared: Message = message(&Pool::new(), 1, &[20 * KIB]);
        net.sides.iter_mut().for_each(|side| side.send(shared.clone()));
        net.run_until(|sides| sides.iter().all(|side| !side.received.is_empty()));
        net.sides.iter().for_each(|side| assert_pattern(&side.received[0], 1, 20 * KIB));
    });
}
