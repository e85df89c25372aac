//! What a shard has said of itself, as the verdict, the table and the JSON all read it.

use outrigger_pserver::status::{Presence, ShardStatus, Silence, Stage};
use outrigger_transport::Address;

/// One shard at one look.
pub struct Shard {
    /// Its own word for it, or else its place in `--pservers`.
    pub number: usize,
    pub address: Address,
    pub status: Result<ShardStatus, Silence>,
}

/// Those that have answered.
pub fn heard(shards: &[Shard]) -> impl Iterator<Item = (&Shard, &ShardStatus)> + Clone {
    shards.iter().filter_map(|shard| Some((shard, shard.status.as_ref().ok()?)))
}

pub fn has_ended(status: &ShardStatus) -> bool {
    matches!(status.stage, Stage::Finished | Stage::Aborted(_))
}

pub fn stage_name(stage: &Stage) -> &'static str {
    match stage {
        Stage::Loading => "loading",
        Stage::Vacant => "no job",
        Stage::Applying => "applying",
        Stage::Saving => "saving",
        Stage::Finished => "finished",
        Stage::Aborted(_) => "aborted",
        _ => "serving",
    }
}

pub fn connected(status: &ShardStatus) -> usize {
    status.ranks.iter().filter(|rank| rank.presence == Presence::Connected).count()
}

pub fn rows_of(status: &ShardStatus) -> u64 {
    status.rows.iter().map(|(_, rows)| *rows).fold(0, u64::saturating_add)
}
