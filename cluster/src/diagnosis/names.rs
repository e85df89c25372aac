//! Names any number of shards or ranks in a few words.

use std::net::IpAddr;

use super::shard::{ShardView, answered};

/// A long list shows at most this many ranges of consecutive numbers.
const MAX_NAMED_RANGES: usize = 8;
/// A list of up to this many shards or ranks shows their addresses too.
const MAX_WITH_ADDRESSES: usize = 3;

/// Names shards, as in `shard 2 (node7:7164)`, or `shards 0-41, 43`.
pub fn shards(shards: &[&ShardView]) -> String {
    name(
        "shard",
        shards.iter().map(|shard| (shard.number, Some(shard.address.to_string()))).collect(),
    )
}

/// Names ranks, as in `rank 2 (10.0.0.7)`, or `ranks 0-41, 43`.
pub fn ranks(ranks: &[usize], shards: &[ShardView]) -> String {
    let with_host = |&rank| (rank, host_of(rank, shards).map(|host| host.to_string()));
    name("rank", ranks.iter().map(with_host).collect())
}

/// The address from which a rank connects. A loopback address is used only if no shard sees another.
pub fn host_of(rank: usize, shards: &[ShardView]) -> Option<IpAddr> {
    let hosts = answered(shards).filter_map(|(_, status)| status.ranks.get(rank)?.host);
    hosts.min_by_key(IpAddr::is_loopback)
}

/// Lists numbered items after `noun`. Each item is a number and its address, if that is known.
fn name(noun: &str, mut items: Vec<(usize, Option<String>)>) -> String {
    items.sort();
    let noun = if items.len() == 1 { noun.to_owned() } else { format!("{noun}s") };
    if items.len() <= MAX_WITH_ADDRESSES {
        let with_address = |(number, address): (usize, Option<String>)| match address {
            Some(address) => format!("{number} ({address})"),
            None => number.to_string(),
        };
        return format!(
            "{noun} {}",
            items.into_iter().map(with_address).collect::<Vec<_>>().join(", ")
        );
    }
    let ranges: Vec<_> = items.chunk_by(|before, after| before.0 + 1 == after.0).collect();
    let (named, rest) = ranges.split_at(ranges.len().min(MAX_NAMED_RANGES));
    let span = |range: &&[(usize, _)]| match range {
        [first, .., last] => format!("{}-{}", first.0, last.0),
        only => only[0].0.to_string(),
    };
    let named = named.iter().map(span).collect::<Vec<_>>().join(", ");
    match rest.iter().map(|range| range.len()).sum() {
        0usize => format!("{noun} {named}"),
        more => format!("{noun} {named} and {more} more"),
    }
}
