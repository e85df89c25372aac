//! Names any number of shards or ranks in a few words.

use std::net::IpAddr;

use super::shard::{Shard, heard};

const NAMED_RUNS: usize = 8;
/// Up to this many are given with their addresses.
const PLACED: usize = 3;

/// As `shard 2 (node7:7164)`, or `shards 0-41, 43`.
pub fn shards(shards: &[&Shard]) -> String {
    name("shard", shards.iter().map(|it| (it.number, Some(it.address.to_string()))).collect())
}

/// As `rank 2 (10.0.0.7)`, or `ranks 0-41, 43`.
pub fn ranks(ranks: &[usize], shards: &[Shard]) -> String {
    let place = |&rank| (rank, host_of(rank, shards).map(|host| host.to_string()));
    name("rank", ranks.iter().map(place).collect())
}

/// Over loopback only if no shard knows better.
pub fn host_of(rank: usize, shards: &[Shard]) -> Option<IpAddr> {
    let hosts = heard(shards).filter_map(|(_, status)| status.ranks.get(rank)?.host);
    hosts.min_by_key(IpAddr::is_loopback)
}

fn name(noun: &str, mut items: Vec<(usize, Option<String>)>) -> String {
    items.sort();
    let noun = if items.len() == 1 { noun.to_owned() } else { format!("{noun}s") };
    if items.len() <= PLACED {
        let placed = |(number, place): (usize, Option<String>)| match place {
            Some(place) => format!("{number} ({place})"),
            None => number.to_string(),
        };
        return format!("{noun} {}", items.into_iter().map(placed).collect::<Vec<_>>().join(", "));
    }
    let runs: Vec<_> = items.chunk_by(|before, after| before.0 + 1 == after.0).collect();
    let (named, rest) = runs.split_at(runs.len().min(NAMED_RUNS));
    let span = |run: &&[(usize, _)]| match run {
        [first, .., last] => format!("{}-{}", first.0, last.0),
        only => only[0].0.to_string(),
    };
    let named = named.iter().map(span).collect::<Vec<_>>().join(", ");
    match rest.iter().map(|run| run.len()).sum() {
        0usize => format!("{noun} {named}"),
        more => format!("{noun} {named} and {more} more"),
    }
}
