//! Explains the bad links by as few faults as it can: a host, a link, or the whole network.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::link::{Health, LinkResult};

/// A place to look, and what was seen there.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Suspect {
    /// One for a host, two for the link between them, and none if every link is bad.
    pub hosts: Vec<String>,
    /// The worst of its links.
    pub health: Health,
    /// Those links' symptoms, or the worst link's.
    pub evidence: String,
}

/// The tested links between two hosts, whichever dialled.
type Pairs<'a> = BTreeMap<[&'a str; 2], Vec<&'a LinkResult>>;

impl Suspect {
    /// Such as `the link between a and b`.
    pub fn place(&self) -> String {
        match &self.hosts[..] {
            [] => "every link".into(),
            [host] => format!("host {host}"),
            hosts => format!("the link between {}", hosts.join(" and ")),
        }
    }
}

/// The worst come first.
pub fn suspects(links: &[LinkResult]) -> Vec<Suspect> {
    let mut pairs = Pairs::new();
    for link in links.iter().filter(|link| link.health != Health::Untested) {
        let mut ends = [link.from.as_str(), link.to.as_str()];
        ends.sort_unstable();
        pairs.entry(ends).or_default().push(link);
    }
    let mut suspects = Vec::new();
    // A host that neither reports nor answers is down, and its links say nothing of their other ends.
    let untested = links.iter().filter(|link| link.health == Health::Untested);
    for host in untested.clone().map(|link| link.from.as_str()).collect::<BTreeSet<_>>() {
        let mut own = pairs
            .iter()
            .filter(|(ends, _)| ends.contains(&host))
            .flat_map(|(_, links)| links)
            .peekable();
        if own.peek().is_some() && own.all(|link| link.health == Health::Failed) {
            suspects.push(accuse(
                &[host],
                pairs.extract_if(.., |ends, _| ends.contains(&host)).collect(),
            ));
        }
    }
    for level in [Health::Failed, Health::Degraded] {
        let is_bad = |links: &[&LinkResult]| links.iter().any(|link| link.health == level);
        if pairs.len() > 1
            && pairs.values().all(|links| is_bad(links))
            && worst_host(&pairs, is_bad).is_some_and(|(_, rivals)| rivals > 1)
        {
            suspects.push(accuse(&[], std::mem::take(&mut pairs)));
        }
        while let Some((host, _)) = worst_host(&pairs, is_bad) {
            let own = pairs.extract_if(.., |ends, _| ends.contains(&host)).collect();
            suspects.push(accuse(&[host], own));
        }
        let left: Vec<_> = pairs.extract_if(.., |_, links| is_bad(links)).collect();
        suspects
            .extend(left.into_iter().map(|(ends, links)| accuse(&ends, [(ends, links)].into())));
    }
    let mut named: BTreeSet<_> =
        suspects.iter().filter(|it| it.hosts.len() == 1).map(|it| it.hosts[0].clone()).collect();
    for link in untested {
        if named.insert(link.from.clone()) {
            suspects.push(Suspect {
                hosts: vec![link.from.clone()],
                health: link.health,
                evidence: link.symptoms.join(", "),
            });
        }
    }
    suspects.sort_by_key(|suspect| Reverse(suspect.health));
    suspects
}

/// The host with the most bad pairs, if those are two or more and over half of its own, and how
/// many hosts have that many.
fn worst_host<'a>(
    pairs: &Pairs<'a>,
    is_bad: impl Fn(&[&LinkResult]) -> bool,
) -> Option<(&'a str, usize)> {
    let mut counts = BTreeMap::<_, (usize, usize)>::new();
    for (ends, links) in pairs {
        for host in ends {
            let (bad, all) = counts.entry(*host).or_default();
            (*bad, *all) = (*bad + usize::from(is_bad(links)), *all + 1);
        }
    }
    counts.retain(|_, (bad, all)| *bad >= 2 && 2 * *bad > *all);
    let (&host, &(most, _)) = counts.iter().max_by_key(|(_, (bad, all))| (*bad, Reverse(*all)))?;
    Some((host, counts.values().filter(|(bad, _)| *bad == most).count()))
}

fn accuse(hosts: &[&str], pairs: Pairs<'_>) -> Suspect {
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
    fn blame(hosts: &str, failed: &str, degraded: &str, silent: &str) -> Vec<String> {
        let pairs = hosts.chars().flat_map(|from| hosts.chars().map(move |to| (from, to)));
        let link = |(from, to): (char, char)| LinkResult {
            from: from.into(),
            to: to.into(),
            health: match format!("{from}{to}") {
                _ if silent.contains(from) => Health::Untested,
                name if failed.contains(&name) => Health::Failed,
                name if degraded.contains(&name) => Health::Degraded,
                _ => Health::Clean,
            },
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
            .map(|it| format!("{} {}", it.hosts.concat(), it.health.name()))
            .collect()
    }

    #[test]
    fn one_bad_pair_is_a_link_and_many_that_meet_are_a_host() {
        assert_eq!(blame("abcd", "", "", ""), [""; 0]);
        assert_eq!(blame("ab", "ab ba", "", ""), ["ab failed"]);
        assert_eq!(blame("abcd", "", "bc cb", ""), ["bc degraded"]);
        assert_eq!(blame("abcd", "ab cd", "", ""), ["ab failed", "cd failed"]);
        assert_eq!(blame("abcd", "ac bc cd", "ab", ""), ["c failed", "ab degraded"]);
        assert_eq!(blame("abcdef", "ab ac", "", ""), ["ab failed", "ac failed"]);
        assert_eq!(blame("abcd", "ab ac ad bc bd", "", ""), ["b failed", "a failed"]);
    }

    #[test]
    fn trouble_everywhere_names_no_host_and_hides_no_worse_fault() {
        let all = "ab ac ad bc bd cd";
        assert_eq!(blame("abcd", "", all, ""), [" degraded"]);
        assert_eq!(blame("abcd", "ad", all, ""), ["ad failed", " degraded"]);
    }

    #[test]
    fn a_host_that_is_down_is_named_once_and_one_that_only_we_miss_is_named_too() {
        assert_eq!(blame("abc", "ac bc", "", "c"), ["c failed"]);
        assert_eq!(blame("abc", "", "", "c"), ["c untested"]);
    }

    #[test]
    fn hosts_that_are_down_put_no_blame_on_those_that_are_up() {
        assert_eq!(blame("abc", "ab ac", "", "bc"), ["b failed", "c failed"]);
        assert_eq!(blame("abcd", "ca cb da db", "", "ab"), ["a failed", "b failed"]);
    }
}
