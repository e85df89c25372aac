//! One shard's reply to a status request, and the figures that are derived from it.

use outrigger_pserver::status::{Presence, ShardStatus, Silence, Stage};
use outrigger_transport::Address;

/// A shard's address and its status, or the reason why it gave none.
pub struct ShardView {
    /// The number that the shard reports, or else its position in the list of pservers.
    pub number: usize,
    pub address: Address,
    pub status: Result<ShardStatus, Silence>,
}

impl ShardView {
    /// Pairs each address with the reply from it.
    pub fn all(addresses: &[Address], replies: Vec<Result<ShardStatus, Silence>>) -> Vec<Self> {
        let mut shards = Vec::new();
        for (position, (address, status)) in addresses.iter().zip(replies).enumerate() {
            let reported = status.as_ref().ok().and_then(|status| status.index);
            let number = reported.map_or(position, |index| index as usize);
            shards.push(Self { number, address: address.clone(), status });
        }
        shards
    }

    /// Whether the shard has answered, and its job has not ended.
    pub fn is_live(&self) -> bool {
        self.status.as_ref().is_ok_and(|status| !has_ended(status))
    }
}

/// The shards that have answered, each with its status.
pub fn answered(shards: &[ShardView]) -> impl Iterator<Item = (&ShardView, &ShardStatus)> + Clone {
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

/// The number of ranks that are connected to the shard.
pub fn connected(status: &ShardStatus) -> usize {
    status.ranks.iter().filter(|rank| rank.presence == Presence::Connected).count()
}

/// The number of the model's rows in all of the shard's sparse tables.
pub fn rows_of(status: &ShardStatus) -> u64 {
    let model_tables = status.rows.iter().filter(|(table, _)| table != crate::BEST_MODEL_TABLE);
    model_tables.map(|(_, rows)| *rows).fold(0, u64::saturating_add)
}
