//! Says what holds a job up: the first cause, and not the processes that wait for it.
//!
//! No rank can push until every shard has answered its pull. So a shard that is silent, loading or
//! behind comes before any rank, and a rank that is away before one that is only late.

use std::collections::BTreeSet;
use std::time::Duration;

use outrigger_pserver::status::{Presence, RankStatus, ShardStatus, Stage};
use outrigger_text::units;
use outrigger_transport::Setting;
use serde::Serialize;

use super::names;
use super::shard::{ShardView, answered, has_ended};

/// If the job took a step this recently, a shard that we cannot reach is not holding it up.
const RECENT_STEP: Duration = Duration::from_secs(1);
const PSERVERS: Setting = Setting("pservers");
const RDMA_TCP: Setting = Setting("rdma_tcp");

/// How a job is doing, in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Training,
    /// The job is starting or recovering.
    Waiting,
    /// A process is missing, or the step has waited too long.
    Stalled,
    Finished,
    Aborted,
    /// A shard does not answer us, though the job may be well.
    Unreachable,
    /// A shard has refused our token or job name.
    Refused,
}

/// Where a job stands, and what its current step waits for.
pub struct JobDiagnosis {
    pub state: JobState,
    /// The diagnosis as one line for people.
    pub summary: String,
    /// The step of the shard that is furthest ahead.
    pub step: Option<u64>,
    /// How long the job has been at that step.
    pub waited: Option<Duration>,
    /// The shards that the step waits for.
    pub shards: Vec<usize>,
    /// The ranks that the step waits for.
    pub ranks: Vec<usize>,
}

/// The shards or ranks that a step waits for, and why.
struct Holdup {
    state: JobState,
    text: String,
    shards: Vec<usize>,
    ranks: Vec<usize>,
}

impl JobDiagnosis {
    /// Diagnoses the job that `shards` belong to. A wait of `stall` or more is a stall, whatever
    /// its cause.
    pub fn of(shards: &[ShardView], stall: Duration) -> Self {
        let step = answered(shards).filter_map(|(_, status)| status.step).max();
        let furthest = answered(shards).filter(|(_, status)| status.step == step);
        let waited = furthest.map(|(_, status)| status.waited).min();
        if let Some((state, summary)) = ended_or_unobservable(shards, step, waited) {
            return Self { state, summary, step, waited, shards: Vec::new(), ranks: Vec::new() };
        }
        let Holdup { state, text, shards, ranks } = holdup(shards, step);
        let time = waited.unwrap_or_default();
        let subject = step.map_or("the job".to_owned(), |step| format!("step {step}"));
        let summary =
            format!("{subject} has waited {} for {text}", units::time(time.as_secs_f64() * 1e6));
        let state = if time >= stall { JobState::Stalled } else { state };
        Self { state, summary, step, waited, shards, ranks }
    }
}

/// The state and summary of a job that has ended or cannot be observed, and so waits for nobody.
fn ended_or_unobservable(
    shards: &[ShardView],
    step: Option<u64>,
    waited: Option<Duration>,
) -> Option<(JobState, String)> {
    let refusal = shards.iter().find_map(|shard| {
        Some((shard, shard.status.as_ref().err().filter(|silence| silence.is_refusal)?))
    });
    if let Some((shard, silence)) = refusal {
        let summary = format!("{} refused us: {}", names::shards(&[shard]), silence.reason);
        return Some((JobState::Refused, summary));
    }
    for (_, status) in answered(shards) {
        if let Stage::Aborted(cause) = &status.stage {
            return Some((JobState::Aborted, format!("the job was aborted: {cause}")));
        }
    }
    let silent = silent_shards(shards);
    let is_finished = answered(shards).all(|(_, status)| status.stage == Stage::Finished);
    let (state, summary) = match (silent, waited) {
        (None, _) if is_finished => {
            (JobState::Finished, format!("the job has finished, at step {}", step.unwrap_or(0)))
        }
        (Some(silent), None) => (
            JobState::Unreachable,
            format!(
                "no answer from {}; check {PSERVERS} and {RDMA_TCP}, and that the job still runs",
                silent.text
            ),
        ),
        (Some(silent), _) if is_finished => (
            JobState::Unreachable,
            format!("no answer from {}; the others have finished the job", silent.text),
        ),
        (Some(silent), Some(waited)) if waited < RECENT_STEP && is_stepping(shards) => (
            JobState::Unreachable,
            format!("no answer from {}; the others have just taken a step", silent.text),
        ),
        _ => return None,
    };
    Some((state, summary))
}

/// Whether every shard that answered has applied a step since it started.
fn is_stepping(shards: &[ShardView]) -> bool {
    answered(shards).all(|(_, status)| status.counts.steps > 0)
}

/// Finds what `step` waits for, by trying each possible cause, the most basic first.
fn holdup(shards: &[ShardView], step: Option<u64>) -> Holdup {
    let blame_shards = |state, text: &str, test: &dyn Fn(&ShardStatus) -> bool| {
        let found = answered(shards).filter(|(_, status)| test(status)).map(|(shard, _)| shard);
        holdup_by_shards(state, &found.collect::<Vec<_>>(), text)
    };
    if answered(shards).all(|(_, status)| status.stage == Stage::Vacant)
        && silent_shards(shards).is_none()
    {
        let text = "its trainers, none of which has joined".to_owned();
        return Holdup { state: JobState::Waiting, text, shards: Vec::new(), ranks: Vec::new() };
    }
    let lowest = answered(shards).filter_map(|(_, status)| status.step).min();
    let is_behind = |status: &ShardStatus| {
        status.step.zip(step).is_some_and(|(own, furthest)| furthest - own > 1)
    };
    let has_begun = step.is_some_and(|step| step > 0);
    let state_if_vacant = if has_begun { JobState::Stalled } else { JobState::Waiting };
    silent_shards(shards)
        .map(|silent| with_gone_ranks(silent, shards))
        .or_else(|| {
            blame_shards(JobState::Waiting, "loading", &|status| status.stage == Stage::Loading)
        })
        .or_else(|| {
            blame_shards(state_if_vacant, "holding no job", &|status| status.stage == Stage::Vacant)
        })
        .or_else(|| absent_ranks(shards))
        .or_else(|| {
            blame_shards(JobState::Training, "writing a checkpoint", &|status| {
                status.stage == Stage::Saving
            })
        })
        .or_else(|| blame_shards(JobState::Waiting, "catching up", &is_behind))
        .or_else(|| late_ranks(shards, lowest))
        .or_else(|| {
            blame_shards(JobState::Training, "applying it", &|status| status.step == lowest)
        })
        .expect("some shard has answered, and is at the lowest step")
}

/// Blames the shards in `found` for the reason `text`. Returns `None` if there are none.
fn holdup_by_shards(state: JobState, found: &[&ShardView], text: &str) -> Option<Holdup> {
    (!found.is_empty()).then(|| Holdup {
        state,
        text: format!("{}: {text}", names::shards(found)),
        shards: found.iter().map(|shard| shard.number).collect(),
        ranks: Vec::new(),
    })
}

/// Blames the shards that did not answer, with the first one's reason.
fn silent_shards(shards: &[ShardView]) -> Option<Holdup> {
    let found: Vec<_> = shards.iter().filter(|shard| shard.status.is_err()).collect();
    holdup_by_shards(JobState::Stalled, &found, &found.first()?.status.as_ref().err()?.reason)
}

/// Adds the ranks that have disconnected, as when a whole host has died. A rank that has never
/// connected is left out, since it may only be waiting for the silent shard.
fn with_gone_ranks(mut cause: Holdup, shards: &[ShardView]) -> Holdup {
    let connected = ranks_where(answered(shards), |rank| rank.presence == Presence::Connected);
    let gone = ranks_where(answered(shards), |rank| rank.presence == Presence::Gone);
    cause.ranks = gone.difference(&connected).copied().collect();
    if !cause.ranks.is_empty() {
        cause.text += &format!("; and for {}: not connected", names::ranks(&cause.ranks, shards));
    }
    cause
}

/// Blames the ranks that are connected to no shard, or else those that lack a connection to some.
fn absent_ranks(shards: &[ShardView]) -> Option<Holdup> {
    // A shard that has finished needs nobody.
    let unfinished = answered(shards).filter(|(_, status)| !has_ended(status));
    let is_absent = |rank: &RankStatus| rank.presence != Presence::Connected;
    let absent = ranks_where(unfinished.clone(), is_absent);
    let connected = ranks_where(unfinished.clone(), |rank| !is_absent(rank));
    let has_left =
        !ranks_where(unfinished.clone(), |rank| rank.presence == Presence::Gone).is_empty();
    let state = if has_left { JobState::Stalled } else { JobState::Waiting };

    let mut ranks: Vec<_> = absent.difference(&connected).copied().collect();
    let mut text = "not connected".to_owned();
    if ranks.is_empty() {
        ranks.extend(absent);
        let unreached_shards = unfinished.filter(|(_, status)| status.ranks.iter().any(is_absent));
        let unreached_shards: Vec<_> = unreached_shards.map(|(shard, _)| shard).collect();
        text += &format!(" to {}", names::shards(&unreached_shards));
    }
    holdup_by_ranks(state, ranks, &text, shards)
}

/// The ranks that have not pushed. Only the shards at the lowest step count, because no rank can
/// push to the other shards until these have caught up.
fn late_ranks(shards: &[ShardView], lowest: Option<u64>) -> Option<Holdup> {
    let last = answered(shards)
        .filter(|(_, status)| status.step == lowest && status.stage == Stage::Serving);
    let is_applying = answered(shards)
        .any(|(_, status)| status.step == lowest && status.stage == Stage::Applying);
    let late = ranks_where(last.clone(), |rank| !rank.has_pushed);
    let waiting: Vec<_> = last.map(|(shard, _)| shard).collect();
    let mut text = "connected, but no push yet".to_owned();
    if waiting.len() < answered(shards).count() {
        text += &format!(" at {}", names::shards(&waiting));
    }
    // The shards are not asked at the same instant, so one that has applied the step may seem late.
    holdup_by_ranks(JobState::Training, late.into_iter().collect(), &text, shards)
        .filter(|_| !is_applying)
}

/// Blames `ranks` for the reason `text`. Returns `None` if there are none.
fn holdup_by_ranks(
    state: JobState,
    ranks: Vec<usize>,
    text: &str,
    shards: &[ShardView],
) -> Option<Holdup> {
    let text = format!("{}: {text}", names::ranks(&ranks, shards));
    (!ranks.is_empty()).then_some(Holdup { state, text, shards: Vec::new(), ranks })
}

/// The ranks that pass `test` at any of these shards.
fn ranks_where<'a>(
    shards: impl Iterator<Item = (&'a ShardView, &'a ShardStatus)>,
    test: impl Fn(&RankStatus) -> bool,
) -> BTreeSet<usize> {
    let ranks = shards.flat_map(|(_, status)| status.ranks.iter().enumerate());
    ranks.filter(|(_, rank)| test(rank)).map(|(number, _)| number).collect()
}

/// A warning if the shards that we polled are not exactly the shards of one job.
pub fn list_mismatch(shards: &[ShardView]) -> Option<String> {
    let mut members = answered(shards).filter(|(_, status)| status.run.is_some());
    let (first, job) = members.next()?;
    if let Some((other, _)) = members.find(|(_, status)| status.run != job.run) {
        let both = names::shards(&[first, other]);
        return Some(format!("{both} belong to different jobs; check {PSERVERS}"));
    }
    (job.shards != shards.len() as u64).then(|| {
        format!(
            "the job has {}, not {}; give the trainers' {PSERVERS}, {} and {}",
            units::plural(job.shards, "shard"),
            shards.len(),
            Setting("ports_num"),
            Setting("ports_num_for_sparse"),
        )
    })
}
