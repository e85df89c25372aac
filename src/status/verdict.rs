//! Says what holds a job up: the first cause, and not those who wait for it.
//!
//! No rank can push until every shard has answered its pull. So a shard that is silent, loading or
//! behind comes before any rank, and a rank that is away before one that is only late.

use std::collections::BTreeSet;
use std::time::Duration;

use outrigger_pserver::status::{Presence, RankStatus, ShardStatus, Stage};
use outrigger_text::units;
use serde::Serialize;

use super::names;
use super::shard::{Shard, has_ended, heard};

/// A job that took a step this lately does not wait for a shard that we cannot reach.
const JUST_NOW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Training,
    /// For a start or a recovery that is under way.
    Waiting,
    Stalled,
    Finished,
    Aborted,
    Unreachable,
    Refused,
}

pub struct Verdict {
    pub state: State,
    /// One line.
    pub summary: String,
    /// That of the shard which is furthest.
    pub step: Option<u64>,
    pub waited: Option<Duration>,
    /// Whom the step waits for.
    pub shards: Vec<usize>,
    pub ranks: Vec<usize>,
}

struct Cause {
    state: State,
    words: String,
    shards: Vec<usize>,
    ranks: Vec<usize>,
}

impl Verdict {
    /// A wait of `stall` or more is a stall, whatever its cause.
    pub fn of(shards: &[Shard], stall: Duration) -> Self {
        let step = heard(shards).filter_map(|(_, status)| status.step).max();
        let furthest = heard(shards).filter(|(_, status)| status.step == step);
        let waited = furthest.map(|(_, status)| status.waited).min();
        if let Some((state, summary)) = without_a_wait(shards, step, waited) {
            return Self { state, summary, step, waited, shards: Vec::new(), ranks: Vec::new() };
        }
        let Cause { state, words, shards, ranks } = cause(shards, step);
        let time = waited.unwrap_or_default();
        let subject = step.map_or("the job".to_owned(), |step| format!("step {step}"));
        let summary =
            format!("{subject} has waited {} for {words}", units::time(time.as_secs_f64() * 1e6));
        let state = if time >= stall { State::Stalled } else { state };
        Self { state, summary, step, waited, shards, ranks }
    }
}

fn without_a_wait(
    shards: &[Shard],
    step: Option<u64>,
    waited: Option<Duration>,
) -> Option<(State, String)> {
    let refusal = shards.iter().find_map(|shard| {
        Some((shard, shard.status.as_ref().err().filter(|silence| silence.is_refusal)?))
    });
    if let Some((shard, silence)) = refusal {
        let summary = format!("{} refused us: {}", names::shards(&[shard]), silence.reason);
        return Some((State::Refused, summary));
    }
    for (_, status) in heard(shards) {
        if let Stage::Aborted(cause) = &status.stage {
            return Some((State::Aborted, format!("the job was aborted: {cause}")));
        }
    }
    let silent = silent(shards);
    let is_finished = heard(shards).all(|(_, status)| status.stage == Stage::Finished);
    let (state, summary) = match (silent, waited) {
        (None, _) if is_finished => {
            (State::Finished, format!("the job has finished, at step {}", step.unwrap_or(0)))
        }
        (Some(silent), None) => (
            State::Unreachable,
            format!(
                "no answer from {}; check --pservers, and that the job still runs",
                silent.words
            ),
        ),
        (Some(silent), _) if is_finished => (
            State::Unreachable,
            format!("no answer from {}; the others have finished the job", silent.words),
        ),
        (Some(silent), Some(waited)) if waited < JUST_NOW && is_stepping(shards) => (
            State::Unreachable,
            format!("no answer from {}; the others have just taken a step", silent.words),
        ),
        _ => return None,
    };
    Some((state, summary))
}

fn is_stepping(shards: &[Shard]) -> bool {
    heard(shards).all(|(_, status)| status.counts.steps > 0)
}

fn cause(shards: &[Shard], step: Option<u64>) -> Cause {
    let blame = |state, words: &str, is_it: &dyn Fn(&ShardStatus) -> bool| {
        let found = heard(shards).filter(|(_, status)| is_it(status)).map(|(shard, _)| shard);
        of_shards(state, &found.collect::<Vec<_>>(), words)
    };
    if heard(shards).all(|(_, status)| status.stage == Stage::Vacant) && silent(shards).is_none() {
        let words = "its trainers, none of which has joined".to_owned();
        return Cause { state: State::Waiting, words, shards: Vec::new(), ranks: Vec::new() };
    }
    let lowest = heard(shards).filter_map(|(_, status)| status.step).min();
    let is_behind = |status: &ShardStatus| {
        status.step.zip(step).is_some_and(|(own, furthest)| furthest - own > 1)
    };
    let has_begun = step > Some(0);
    let empty = if has_begun { State::Stalled } else { State::Waiting };
    silent(shards)
        .map(|silent| with_gone_ranks(silent, shards))
        .or_else(|| blame(State::Waiting, "loading", &|it| it.stage == Stage::Loading))
        .or_else(|| blame(empty, "holding no job", &|it| it.stage == Stage::Vacant))
        .or_else(|| absent_ranks(shards))
        .or_else(|| blame(State::Training, "writing a checkpoint", &|it| it.stage == Stage::Saving))
        .or_else(|| blame(State::Waiting, "catching up", &is_behind))
        .or_else(|| late_ranks(shards, lowest))
        .or_else(|| blame(State::Training, "applying it", &|it| it.step == lowest))
        .expect("some shard has answered, and is at the lowest step")
}

fn of_shards(state: State, found: &[&Shard], words: &str) -> Option<Cause> {
    (!found.is_empty()).then(|| Cause {
        state,
        words: format!("{}: {words}", names::shards(found)),
        shards: found.iter().map(|shard| shard.number).collect(),
        ranks: Vec::new(),
    })
}

fn silent(shards: &[Shard]) -> Option<Cause> {
    let found: Vec<_> = shards.iter().filter(|shard| shard.status.is_err()).collect();
    of_shards(State::Stalled, &found, &found.first()?.status.as_ref().err()?.reason)
}

/// As when a whole host has died. A rank that never came may only be waiting for that shard.
fn with_gone_ranks(mut cause: Cause, shards: &[Shard]) -> Cause {
    let connected = ranks_where(heard(shards), |rank| rank.presence == Presence::Connected);
    let gone = ranks_where(heard(shards), |rank| rank.presence == Presence::Gone);
    cause.ranks = gone.difference(&connected).copied().collect();
    if !cause.ranks.is_empty() {
        cause.words += &format!("; and for {}: not connected", names::ranks(&cause.ranks, shards));
    }
    cause
}

fn absent_ranks(shards: &[Shard]) -> Option<Cause> {
    // A shard that has finished needs nobody.
    let needy = heard(shards).filter(|(_, status)| !has_ended(status));
    let is_absent = |rank: &RankStatus| rank.presence != Presence::Connected;
    let absent = ranks_where(needy.clone(), is_absent);
    let connected = ranks_where(needy.clone(), |rank| !is_absent(rank));
    let has_left = !ranks_where(needy.clone(), |rank| rank.presence == Presence::Gone).is_empty();
    let state = if has_left { State::Stalled } else { State::Waiting };

    let mut ranks: Vec<_> = absent.difference(&connected).copied().collect();
    let mut words = "not connected".to_owned();
    if ranks.is_empty() {
        ranks.extend(absent);
        let cut_off = needy.filter(|(_, status)| status.ranks.iter().any(is_absent));
        let cut_off: Vec<_> = cut_off.map(|(shard, _)| shard).collect();
        words += &format!(" to {}", names::shards(&cut_off));
    }
    of_ranks(state, ranks, &words, shards)
}

/// Only the shards at the lowest step count: the others' ranks wait for those.
fn late_ranks(shards: &[Shard], lowest: Option<u64>) -> Option<Cause> {
    let last = heard(shards).filter(|(_, it)| it.step == lowest && it.stage == Stage::Serving);
    let busy = heard(shards).any(|(_, it)| it.step == lowest && it.stage == Stage::Applying);
    let late = ranks_where(last.clone(), |rank| !rank.has_pushed);
    let waiting: Vec<_> = last.map(|(shard, _)| shard).collect();
    let mut words = "connected, but no push yet".to_owned();
    if waiting.len() < heard(shards).count() {
        words += &format!(" at {}", names::shards(&waiting));
    }
    // The shards are not asked at the same instant, so one that has applied the step may seem late.
    of_ranks(State::Training, late.into_iter().collect(), &words, shards).filter(|_| !busy)
}

fn of_ranks(state: State, ranks: Vec<usize>, words: &str, shards: &[Shard]) -> Option<Cause> {
    let words = format!("{}: {words}", names::ranks(&ranks, shards));
    (!ranks.is_empty()).then_some(Cause { state, words, shards: Vec::new(), ranks })
}

/// The ranks of which it is true at any of these shards.
fn ranks_where<'a>(
    shards: impl Iterator<Item = (&'a Shard, &'a ShardStatus)>,
    is_it: impl Fn(&RankStatus) -> bool,
) -> BTreeSet<usize> {
    let ranks = shards.flat_map(|(_, status)| status.ranks.iter().enumerate());
    ranks.filter(|(_, rank)| is_it(rank)).map(|(number, _)| number).collect()
}

/// What is wrong with the list of shards that we were given.
pub fn doubt(shards: &[Shard]) -> Option<String> {
    let mut members = heard(shards).filter(|(_, status)| status.run.is_some());
    let (first, job) = members.next()?;
    if let Some((other, _)) = members.find(|(_, status)| status.run != job.run) {
        let both = names::shards(&[first, other]);
        return Some(format!("{both} belong to different jobs; check --pservers"));
    }
    (job.shards != shards.len() as u64).then(|| {
        format!(
            "the job has {}, not {}; give the trainers' --pservers, --ports_num and --ports_num_for_sparse",
            units::plural(job.shards, "shard"),
            shards.len()
        )
    })
}
