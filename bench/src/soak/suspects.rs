//! Explains a soak's bad links by as few faults as possible: a host, a link, or the whole network.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::health::{Health, LinkResult};

/// A host, a link or the whole network that a soak holds responsible for bad links, with the
/// evidence.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Suspect {
    /// One name for a host, two for the link between them, and none if every link is bad.
    pub hosts: Vec<String>,
    /// The health of the suspect's worst link.
    pub health: Health,
    /// The symptoms of the worst link, and for more than one pair of hosts the number of bad links.
    pub evidence: String,
}

/// The tested links, grouped by their two hosts in sorted order, whichever host dialled.
type Pairs<'a> = BTreeMap<[&'a str; 2], Vec<&'a LinkResult>>;

impl Suspect {
    /// Names the suspect, as in `the link between a and b`.
    pub fn place(&self) -> String {
        match &self.hosts[..] {
            [] => "every link".into(),
            [host] => format!("host {host}"),
            hosts => format!("the link between {}", hosts.join(" and ")),
        }
    }
}

/// Finds the suspects for `links`, the worst first.
pub fn suspects(links: &[LinkResult]) -> Vec<Suspect> {
    let (untested, tested): (Vec<_>, Vec<_>) =
        links.iter().partition(|link| link.health == Health::Untested);
    let mut pairs = Pairs::new();
    for link in tested {
        let mut ends = [link.from.as_str(), link.to.as_str()];
        ends.sort_unstable();
        pairs.entry(ends).or_default().push(link);
    }
    // Each stage removes the pairs that it explains.
    let mut suspects = explain_down_hosts(&untested, &mut pairs);
    for level in [Health::Failed, Health::Degraded] {
        suspects.extend(explain_level(level, &mut pairs));
    }
    for link in untested {
        let hosts = vec![link.from.clone()];
        if !suspects.iter().any(|suspect| suspect.hosts == hosts) {
            suspects.push(Suspect {
                hosts,
                health: link.health,
                evidence: link.symptoms.join(", "),
            });
        }
    }
    suspects.sort_by_key(|suspect| Reverse(suspect.health));
    suspects
}

/// Finds the hosts that neither report nor answer. Their links say nothing about the other ends.
fn explain_down_hosts(untested: &[&LinkResult], pairs: &mut Pairs<'_>) -> Vec<Suspect> {
    let silent_hosts: BTreeSet<_> = untested.iter().map(|link| link.from.as_str()).collect();
    let mut suspects = Vec::new();
    for host in silent_hosts {
        let own_pairs = pairs.iter().filter(|(ends, _)| ends.contains(&host));
        let own_links: Vec<_> = own_pairs.flat_map(|(_, links)| links).collect();
        if !own_links.is_empty() && own_links.iter().all(|link| link.health == Health::Failed) {
            suspects.push(suspect_from(&[host], take_pairs_of(host, pairs)));
        }
    }
    suspects
}

/// Explains the pairs with a link of health `level`: by the whole network if all pairs are bad and
/// no host stands out, then by hosts, and lastly link by link.
fn explain_level(level: Health, pairs: &mut Pairs<'_>) -> Vec<Suspect> {
    let is_bad = |links: &[&LinkResult]| links.iter().any(|link| link.health == level);
    if pairs.len() > 1
        && pairs.values().all(|links| is_bad(links))
        && worst_host(pairs, is_bad).is_some_and(|(_, tied_hosts)| tied_hosts > 1)
    {
        return vec![suspect_from(&[], std::mem::take(pairs))];
    }
    let mut suspects = Vec::new();
    while let Some((host, _)) = worst_host(pairs, is_bad) {
        suspects.push(suspect_from(&[host], take_pairs_of(host, pairs)));
    }
    for (ends, links) in pairs.extract_if(.., |_, links| is_bad(links)) {
        suspects.push(suspect_from(&ends, Pairs::from([(ends, links)])));
    }
    suspects
}

/// Removes and returns the pairs that `host` is part of.
fn take_pairs_of<'a>(host: &str, pairs: &mut Pairs<'a>) -> Pairs<'a> {
    pairs.extract_if(.., |ends, _| ends.contains(&host)).collect()
}

/// Returns the host with the most bad pairs, and the number of hosts that have as many. A host
/// counts only if at least two of its pairs, and over half of them, are bad.
fn worst_host<'a>(
    pairs: &Pairs<'a>,
    is_bad: impl Fn(&[&LinkResult]) -> bool,
) -> Option<(&'a str, usize)> {
    let mut counts = BTreeMap::<_, (usize, usize)>::new();
    for (ends, links) in pairs {
        for host in ends {
            let (bad, all) = counts.entry(*host).or_default();
            *bad += usize::from(is_bad(links));
            *all += 1;
        }
    }
    counts.retain(|_, (bad, all)| *bad >= 2 && 2 * *bad > *all);
    let (&host, &(max_bad, _)) =
        counts.iter().max_by_key(|(_, (bad, all))| (*bad, Reverse(*all)))?;
    Some((host, counts.values().filter(|(bad, _)| *bad == max_bad).count()))
}

/// Makes a suspect of `hosts`, with the links in `pairs` as the evidence.
fn suspect_from(hosts: &[&str], pairs: Pairs<'_>) -> Suspect {
    let mut links: Vec<_> = pairs.values().flatten().collect();
    let tested = links.len();
    links.retain(|link| link.health != Health::Clean);
    let health = links.iter().map(|link| link.health).max().unwrap_or_default();
    let describe = |link: &&&LinkResult| match tested {
        1 => link.symptoms.join(", "),
        _ => format!("when {} dials {}, {}", link.from, link.to, link.symptoms.join(", ")),
    };
    let worst = links.iter().find(|link| link.health == health).map(describe).unwrap_or_default();
    let evidence = match hosts.len() {
        2 => worst,
        _ => format!("{} of {tested} links are bad; {worst}", links.len()),
    };
    Suspect { hosts: hosts.iter().map(|&host| host.into()).collect(), health, evidence }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hosts are letters. `ab` in `failed` means that a's link to b has failed.
    fn suspects_of(hosts: &str, failed: &str, degraded: &str, silent: &str) -> Vec<String> {
        let pairs = hosts.chars().flat_map(|from| hosts.chars().map(move |to| (from, to)));
        let health = |from: char, to: char| {
            let name = format!("{from}{to}");
            if silent.contains(from) {
                Health::Untested
            } else if failed.contains(&name) {
                Health::Failed
            } else if degraded.contains(&name) {
                Health::Degraded
            } else {
                Health::Clean
            }
        };
        let link = |(from, to): (char, char)| LinkResult {
            from: from.into(),
            to: to.into(),
            health: health(from, to),
            symptoms: Vec::new(),
            bytes_per_second: 0.0,
            p50_us: 0.0,
            p99_us: 0.0,
            max_us: 0.0,
            counts: Default::default(),
        };
        let links: Vec<_> = pairs.filter(|(from, to)| from != to).map(link).collect();
        suspects(&links)
            .iter()
            .map(|suspect| format!("{} {}", suspect.hosts.concat(), suspect.health.name()))
            .collect()
    }

    #[test]
    fn one_bad_pair_is_a_link_and_many_that_meet_are_a_host() {
        assert_eq!(suspects_of("abcd", "", "", ""), [""; 0]);
        assert_eq!(suspects_of("ab", "ab ba", "", ""), ["ab failed"]);
        assert_eq!(suspects_of("abcd", "", "bc cb", ""), ["bc degraded"]);
        assert_eq!(suspects_of("abcd", "ab cd", "", ""), ["ab failed", "cd failed"]);
        assert_eq!(suspects_of("abcd", "ac bc cd", "ab", ""), ["c failed", "ab degraded"]);
        assert_eq!(suspects_of("abcdef", "ab ac", "", ""), ["ab failed", "ac failed"]);
        assert_eq!(suspects_of("abcd", "ab ac ad bc bd", "", ""), ["b failed", "a failed"]);
    }

    #[test]
    fn trouble_everywhere_names_no_host_and_hides_no_worse_fault() {
        let all = "ab ac ad bc bd cd";
        assert_eq!(suspects_of("abcd", "", all, ""), [" degraded"]);
        assert_eq!(suspects_of("abcd", "ad", all, ""), ["ad failed", " degraded"]);
    }

    #[test]
    fn a_host_that_is_down_is_named_once_and_one_that_only_we_miss_is_named_too() {
        assert_eq!(suspects_of("abc", "ac bc", "", "c"), ["c failed"]);
        assert_eq!(suspects_of("abc", "", "", "c"), ["c untested"]);
    }

    #[test]
    fn hosts_that_are_down_put_no_blame_on_those_that_are_up() {
        assert_eq!(suspects_of("abc", "ab ac", "", "bc"), ["b failed", "c failed"]);
        assert_eq!(suspects_of("abcd", "ca cb da db", "", "ab"), ["a failed", "b failed"]);
    }
}
