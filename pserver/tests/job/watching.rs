//! What an observer sees of a job.

use std::time::{Duration, Instant};

use outrigger_pserver::status::{Observer, Presence, ShardStatus, Stage};
use outrigger_pserver::*;

use crate::cluster::*;

fn look_until(
    observer: &mut Observer,
    condition: impl Fn(&ShardStatus) -> bool,
) -> Vec<ShardStatus> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let shards: Vec<_> = observer.look().unwrap().into_iter().map(Result::unwrap).collect();
        if shards.iter().all(&condition) {
            return shards;
        }
        assert!(Instant::now() < deadline, "{shards:?}");
    }
}

#[test]
fn an_observer_counts_the_rows_and_sees_which_rank_comes_last() {
    let cluster = Cluster::start(2);
    let timeout = Duration::from_secs(60);
    let mut observer = Observer::new(&cluster.addresses, &cluster.options, timeout).unwrap();
    look_until(&mut observer, |shard| shard.stage == Stage::Vacant);

    let table = with(sparse(1, 0.0, COUNTING), |table| table.name = "two\nlines".into());
    let job = Job::new(2, vec![table]);
    let mut clients = cluster.join(&job);
    for step in 0..3 {
        for rank in [1, 0] {
            let keys = Vec::from_iter(100 * step..100 * step + 50 + rank as u64);
            let gradient = rows_gradient(&clients[rank], 0, &keys, &vec![1.0; keys.len()]);
            clients[rank].push(vec![gradient], 5, Vec::new).unwrap();
            look_until(&mut observer, |shard| match rank {
                1 => shard.ranks[1].has_pushed && !shard.ranks[0].has_pushed,
                _ => shard.step == Some(step + 1) && shard.stage == Stage::Serving,
            });
        }
    }

    clients.pop();
    let shards = look_until(&mut observer, |shard| shard.ranks[1].presence == Presence::Gone);
    assert_eq!(shards.iter().map(|shard| shard.rows[0].1).sum::<u64>(), 153);
    for (index, shard) in (0..).zip(shards) {
        assert_eq!((shard.index, shard.shards, shard.samples), (Some(index), 2, 30));
        assert_eq!([shard.ranks[0].last_share, shard.ranks[1].last_share], [1.0, 0.0]);
        assert!(shard.ranks[0].lateness > Duration::ZERO && shard.ranks[1].lateness.is_zero());
        assert!(!shard.rows[0].0.contains('\n'));
        assert_eq!(shard.counts.reconnects, 0);
    }

    let mut replacement = cluster.client(1);
    replacement.join(&job).unwrap();
    // The shards roll back for the replacement, which makes rank 0 connect again too.
    let shards = look_until(&mut observer, |shard| {
        shard.ranks.iter().all(|rank| rank.presence == Presence::Connected)
    });
    for shard in shards {
        assert_eq!((shard.counts.rollbacks, shard.counts.reconnects), (1, 2));
    }
}
