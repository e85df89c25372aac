//! Slurm's short forms for lists: `gpu[01-03,7],login` of nodes, and `2(x3),1` of their tasks.

/// The most pservers, trainers, nodes or hosts that a job may have: the protocol's limit on ranks.
pub const MAX_COUNT: usize = 65_536;

/// The longest host name that DNS allows.
const MAX_NAME: usize = 253;

/// Expands a node list into host names, in Slurm's order.
pub fn hosts(list: &str) -> Result<Vec<String>, &'static str> {
    let mut in_brackets = false;
    let ends_item = |letter| {
        in_brackets = letter == '[' || (in_brackets && letter != ']');
        !in_brackets && matches!(letter, ',' | ' ')
    };
    let mut hosts = Vec::new();
    for item in list.split(ends_item).filter(|item| !item.is_empty()) {
        hosts.extend(expand(item, MAX_COUNT - hosts.len())?);
    }
    if hosts.is_empty() { Err("it is empty") } else { Ok(hosts) }
}

/// Expands a task list into the number of tasks on each node.
pub fn tasks(list: &str) -> Option<Vec<usize>> {
    let mut counts = Vec::new();
    for item in list.split(',') {
        let repeated = item.strip_suffix(')').and_then(|item| item.split_once("(x"));
        let (count, nodes) = repeated.unwrap_or((item, "1"));
        let nodes = nodes.parse().ok().filter(|&nodes| nodes <= MAX_COUNT - counts.len())?;
        counts.extend(std::iter::repeat_n(count.parse::<usize>().ok()?, nodes));
    }
    Some(counts)
}

/// Expands one item of a node list into at most `max_names` names.
fn expand(item: &str, max_names: usize) -> Result<Vec<String>, &'static str> {
    let (mut names, mut rest) = (vec![String::new()], item);
    while !rest.is_empty() {
        let suffixes = match rest.strip_prefix('[') {
            Some(inside) => {
                let (ranges, after) = inside.split_once(']').ok_or("a bracket is not closed")?;
                rest = after;
                numbers(ranges)?
            }
            None => {
                let (text, after) = rest.split_at(rest.find('[').unwrap_or(rest.len()));
                rest = after;
                vec![text.to_owned()]
            }
        };
        if names.len() * suffixes.len() > max_names {
            return Err(TOO_MANY);
        }
        let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
        if longest(&names) + longest(&suffixes) > MAX_NAME {
            return Err("a name is longer than 253 characters");
        }
        let extend = |name| suffixes.iter().map(move |suffix| format!("{name}{suffix}"));
        names = names.iter().flat_map(extend).collect();
    }
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || ".-_".contains(letter);
    let are_names = names.iter().all(|name| name.chars().all(is_allowed));
    are_names.then_some(names).ok_or("it holds something that is no host name")
}

const TOO_MANY: &str = "it has more than 65536 hosts";

/// Expands ranges such as `01-03,7`. A range's first number sets the width of all its numbers.
fn numbers(ranges: &str) -> Result<Vec<String>, &'static str> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let number = |text: &str| text.parse::<u64>().ok().filter(|_| text.len() <= 20);
        let ends = number(first).zip(number(last)).filter(|(low, high)| low <= high);
        let (low, high) = ends.ok_or("a range is not of the form 1-4")?;
        if high - low >= (MAX_COUNT - numbers.len()) as u64 {
            return Err(TOO_MANY);
        }
        numbers.extend((low..=high).map(|number| format!("{number:00$}", first.len())));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected names are those of `scontrol show hostnames`.
    #[test]
    fn ranges_keep_their_zeros_and_multiply() {
        for (list, expected) in [
            ("gpu[08-10,7],login", "gpu08 gpu09 gpu10 gpu7 login"),
            ("n[9-10]", "n9 n10"),
            ("r[1-2]n[3,5]", "r1n3 r1n5 r2n3 r2n5"),
            ("127.0.0.[1-2]", "127.0.0.1 127.0.0.2"),
        ] {
            assert_eq!(hosts(list).unwrap().join(" "), expected);
        }
        assert_eq!(hosts("n[1-65536]").unwrap().len(), 65_536);
        assert_eq!(tasks("2(x3),1"), Some(vec![2, 2, 2, 1]));
    }

    #[test]
    fn a_broken_or_endless_list_is_refused() {
        for (list, reason) in [
            ("", "empty"),
            ("n[1-2", "not closed"),
            ("n[2-1]", "range"),
            ("n[]", "range"),
            ("n1]", "no host name"),
            ("n[0-18446744073709551615]", "more than 65536"),
            ("n[1-65536],m", "more than 65536"),
            ("a[1-300]b[1-300]", "more than 65536"),
            (&"n".repeat(254), "longer"),
        ] {
            assert!(hosts(list).unwrap_err().contains(reason), "{list}");
        }
        assert!(["", "2(x", "1(x99999999999)"].iter().all(|list| tasks(list).is_none()));
    }
}
