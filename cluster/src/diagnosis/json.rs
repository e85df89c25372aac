//! A job's status as one JSON object. The size grows with the shards plus the ranks, and not with
//! their product.

use outrigger_pserver::status::Presence;
use serde_json::{Map, Value, json};

use super::shard::{ShardView, answered, connected, rows_of, stage_name};
use super::verdict::{self, JobDiagnosis};
use super::{lateness, names};

/// `time` is the timestamp of the poll.
pub fn to_json(shards: &[ShardView], diagnosis: &JobDiagnosis, time: &str) -> Value {
    let mut ranking = lateness::ranking(shards);
    let slowest =
        ranking.first().filter(|late| late.seconds_behind_others > 0.0).map(|late| late.rank);
    ranking.sort_by_key(|late| late.rank);
    let rank = |rank: usize| {
        let views = answered(shards).filter_map(|(_, status)| status.ranks.get(rank));
        let late = ranking.get(rank);
        json!({
            "rank": rank,
            "host": names::host_of(rank, shards),
            "connected_shards": views.filter(|view| view.presence == Presence::Connected).count(),
            "seconds_after_first": late.map(|late| late.seconds),
            "seconds_after_others": late.map(|late| late.seconds_behind_others),
            "last_share": late.map(|late| late.last_share),
        })
    };
    let ranks = answered(shards).map(|(_, status)| status.ranks.len()).max().unwrap_or(0);
    json!({
        "time": time,
        "state": diagnosis.state,
        "summary": diagnosis.summary,
        "note": verdict::list_mismatch(shards),
        "step": diagnosis.step,
        "step_seconds": lateness::step_time(shards).map(|time| time.as_secs_f64()),
        "waited_seconds": diagnosis.waited.map(|time| time.as_secs_f64()),
        "waits_for": {"shards": diagnosis.shards, "ranks": diagnosis.ranks},
        "slowest_rank": slowest,
        "shards": shards.iter().map(shard).collect::<Vec<_>>(),
        "ranks": (0..ranks).map(rank).collect::<Vec<_>>(),
    })
}

fn shard(ShardView { number, address, status }: &ShardView) -> Value {
    let address = address.to_string();
    let status = match status {
        Ok(status) => status,
        Err(silence) => {
            let state = if silence.is_refusal { "refused" } else { "silent" };
            let reason = &silence.reason;
            return json!({"shard": number, "address": address, "state": state, "reason": reason});
        }
    };
    let tables: Map<_, _> =
        status.rows.iter().map(|(table, rows)| (table.clone(), (*rows).into())).collect();
    json!({
        "shard": number,
        "address": address,
        "state": stage_name(&status.stage).replace(' ', "_"),
        "folder": status.folder,
        "step": status.step,
        "updates": status.updates,
        "samples": status.samples,
        "checkpoint": status.checkpoint,
        "checkpoint_seconds": status.checkpoint_time.as_secs_f64(),
        "second_copy": status.holder,
        "copy_complete": status.is_copy_complete,
        "damaged_files": status.damaged_files,
        "repaired_files": status.counts.repaired_files,
        "uploaded": status.uploads.and_then(|uploads| uploads.step),
        "waited_seconds": status.waited.as_secs_f64(),
        "memory_bytes": status.memory,
        "rows": rows_of(status),
        "rows_by_table": tables,
        "connected_ranks": connected(status),
        "reconnects": status.counts.reconnects,
        "rollbacks": status.counts.rollbacks,
        "damaged_frames": status.counts.damaged_frames,
        "refused_connections": status.counts.refused_connections,
    })
}
