//! Chooses the holder of each shard's second copy.
//!
//! The choice depends only on the list of shards, so every trainer makes the same one, also after a
//! restart and before it has heard from any shard.

use outrigger_transport::Address;

use crate::placement::Layout;

/// The index of each shard's holder, given the shards' addresses and the number of pservers that share
/// them equally. A job with one pserver has no holders.
pub fn choose(
    addresses: &[Address],
    layout: Layout,
    pservers: Option<usize>,
) -> Vec<Option<usize>> {
    let groups = shards_by_pserver(layout, pservers);
    let mut holders = vec![None; addresses.len()];
    if groups.len() < 2 {
        return holders;
    }
    // The pservers of one host stand side by side, and the hosts in the order of their first pservers.
    let mut by_host = Vec::<(String, Vec<&Vec<usize>>)>::new();
    for group in &groups {
        let host = addresses[group[0]].host().to_ascii_lowercase();
        match by_host.iter_mut().find(|(other, _)| *other == host) {
            Some((_, on_host)) => on_host.push(group),
            None => by_host.push((host, vec![group])),
        }
    }
    let most_on_a_host = by_host.iter().map(|(_, on_host)| on_host.len()).max().unwrap_or(0);
    let ring: Vec<_> = by_host
        .iter()
        .flat_map(|(host, on_host)| on_host.iter().map(move |&group| (host, group)))
        .collect();
    for (at, &(host, group)) in ring.iter().enumerate() {
        // This distance gives each pserver one copy to hold, unless one host has most of them.
        let distance = if by_host.len() > 1 { most_on_a_host } else { 1 };
        let (holder_host, mut holder) = ring[(at + distance) % ring.len()];
        if holder_host == host && by_host.len() > 1 {
            let others: Vec<_> = ring.iter().filter(|(other, _)| *other != host).collect();
            holder = others[at % others.len()].1;
        }
        for (&shard, &holding_shard) in group.iter().zip(holder) {
            holders[shard] = Some(holding_shard);
        }
    }
    holders
}

/// The indices of each pserver's shards. Unless `pservers` is given, each shard is one.
fn shards_by_pserver(layout: Layout, pservers: Option<usize>) -> Vec<Vec<usize>> {
    let Some(pservers) = pservers else {
        return (0..layout.shards()).map(|shard| vec![shard]).collect();
    };
    let (dense, sparse) = (layout.dense as usize / pservers, layout.sparse as usize / pservers);
    let shards_of = |pserver: usize| {
        let first_sparse = layout.dense as usize + pserver * sparse;
        (pserver * dense..(pserver + 1) * dense)
            .chain(first_sparse..first_sparse + sparse)
            .collect()
    };
    (0..pservers).map(shards_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holders(hosts: &str, sparse: u32, pservers: Option<usize>) -> Vec<usize> {
        let addresses: Vec<_> = hosts.chars().map(|host| Address::new(host, 1)).collect();
        let layout = Layout { dense: addresses.len() as u32 - sparse, sparse };
        choose(&addresses, layout, pservers).into_iter().flatten().collect()
    }

    #[test]
    fn a_copy_goes_to_another_host_if_there_is_one() {
        assert_eq!(holders("abc", 0, None), [1, 2, 0]);
        assert_eq!(holders("aabb", 0, None), [2, 3, 0, 1]);
        assert_eq!(holders("abAb", 0, None), [1, 0, 3, 2]);
        assert_eq!(holders("aaab", 0, None), [3, 3, 3, 2]);
        assert_eq!(holders("aaa", 0, None), [1, 2, 0]);
    }

    #[test]
    fn a_copy_never_goes_to_a_shard_of_the_same_pserver() {
        assert_eq!(holders("aaaaaa", 2, Some(2)), [2, 3, 0, 1, 5, 4]);
        assert!(holders("aaa", 1, Some(1)).is_empty() && holders("a", 0, None).is_empty());
    }
}
