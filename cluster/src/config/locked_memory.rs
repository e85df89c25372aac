//! Checks at start-up whether a trainer on RDMA may need more locked memory than its limit.

use outrigger_pserver::ClientOptions;
use outrigger_text::units;
use outrigger_transport::Setting;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

const REPLAY_MEMORY: Setting = Setting("replay_memory");
/// What a connection locks for its packets and its queues.
const BYTES_PER_CONNECTION: u64 = 1 << 20;

/// Warns at the start, since the replay log would fill the limit only many steps into the job.
pub fn warn_if_short(client: &ClientOptions) {
    let may_lock_any =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let shards = (client.shards.len() + client.sparse_shards.len()) as u64;
    let needed = client.replay_memory.saturating_add(shards * BYTES_PER_CONNECTION);
    if let Some(limit) =
        getrlimit(Resource::Memlock).current.filter(|&limit| limit < needed && !may_lock_any)
    {
        tracing::warn!(
            "RDMA may come to lock {}, and the limit is {}; run `ulimit -l unlimited`, or lower {REPLAY_MEMORY}",
            units::memory(needed),
            units::memory(limit)
        );
    }
}
