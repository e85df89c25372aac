#!/usr/bin/env python3
"""Plants one bug at a time in a copy of the pserver, and expects the simulator to catch each."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "target" / "planted-bugs"


@dataclass(frozen=True)
class Edit:
    """Replaces the text `right`, which must occur once in `file`, with `wrong`."""

    file: str
    right: str
    wrong: str


BUGS = {
    # The trainer's pull overtakes its replay, and the shard answers at whatever version it has.
    "a pull answered in mid-replay": [
        Edit(
            "client/session/mod.rs",
            "if let Some(push) = self.log.next(cursor, shard) {",
            "if cursor.step + 1 < self.log.step()"
            " && let Some(pull) = peer.pulls.next_request() { return Some(pull); }"
            " if let Some(push) = self.log.next(cursor, shard) {",
        ),
        Edit(
            "shard/pulls.rs",
            "store.version() != pull.version && !may_begin {",
            "store.version() + 1 == pull.version && !may_begin {",
        ),
        Edit(
            "shard/pulls.rs",
            "open.push(OpenPull {",
            "let version = version.min(store.version() + u64::from(may_begin));"
            " open.push(OpenPull {",
        ),
    ],
    # The replay starts one step early, and the shard takes the old push for the present one.
    "a push applied twice": [
        Edit(
            "client/session/recovery.rs",
            "ReplayCursor::at(version)",
            "ReplayCursor::at(version.saturating_sub(1).max(self.log.first()))",
        ),
        Edit("shard/steps.rs", ".filter(|_| push.step >= store.version())", ""),
    ],
    "sums in arrival order": [
        Edit("store/step.rs", "pub state: Buf,", "pub state: Buf, pub at: Option<Instant>,"),
        Edit("store/step.rs", "use std::mem::take;", "use std::{mem::take, time::Instant};"),
        Edit(
            "shard/steps.rs",
            "slot.push.samples = close.samples;",
            "slot.push.samples = close.samples; slot.push.at = Some(self.now);",
        ),
        Edit(
            "store/step.rs",
            "for (rank, push) in (0..).zip(&mut pushes) {",
            "let mut ranks: Vec<_> = (0..).zip(&mut pushes).collect();"
            " ranks.sort_by_key(|(_, push)| push.at); for (rank, push) in ranks {",
        ),
    ],
    "no fsync of the file": [Edit("storage/writing.rs", "file.sync()\n", "Ok(())\n")],
    "no fsync of the folder": [
        Edit("storage/catalog.rs", "Ok(()) => self.sync().map(|()| true),", "Ok(()) => Ok(true),")
    ],
    "no fsync of a row file": [
        Edit("checkpoint/row_file.rs", "sink.sync().map(", "io::Write::flush(&mut sink).map(")
    ],
    "a row that changes before its checkpoint has copied it": [
        Edit("store/dirty_tracker.rs", "|next| row >= next)", "|next| row < next)")
    ],
    "an expired row that lives until it is swept": [
        Edit(
            "store/sparse/update.rs",
            "key_of(values) == key && !now.has_expired(values, evict_after) =>",
            "key_of(values) == key =>",
        )
    ],
    "a claim that keeps the old push": [Edit("shard/membership.rs", "slot.take_push();", "")],
    "writes applied after the gradients": [
        Edit(
            "store/step.rs",
            "tasks.push_back(TableTask::new(table, first));",
            "tasks.push_front(TableTask::new(table, first));",
        )
    ],
    "hyperparameters from a rank with no samples": [
        Edit(
            "store/step.rs",
            "let mut with_samples = pushes.filter(|push| push.samples > 0);",
            "let all: Vec<_> = pushes.collect(); all.iter().find(|push| push.samples > 0)?;"
            " let mut with_samples = all.into_iter().rev();",
        )
    ],
    "a clear that frees rows before their checkpoint has copied them": [
        Edit(
            "store/keyed.rs",
            "removed.clone().try_for_each(|row| self.dirty.touch(row, &self.rows))?;",
            "",
        )
    ],
    "an undo log that misses the rows of a batch": [
        Edit("store/dirty_tracker.rs", "log.record(&self.first_changes,", "log.record(&[],")
    ],
    "an undo that keeps the rows added since": [
        Edit("store/keyed.rs", "self.remove_rows_from(log.base_len);", "")
    ],
    "an undo that leaves a moved key out of the index": [
        Edit("store/keyed.rs", "present_key != Some(key_of(values))", "present_key.is_none()")
    ],
    "a previous undo log that outlives the next step": [
        Edit("store/step.rs", "store.drop_previous_undo_log();", "")
    ],
    "a revert that builds on the row files of a later checkpoint": [
        Edit(
            "checkpoint/load.rs",
            "*set = undone;\n    }",
            "*set = undone;\n    }\n    let row_files = recent_row_files[0].to_vec();",
        )
    ],
    "a load that forgets from which row file each chunk came": [
        Edit("store/restore.rs", "= depth;", "= depth.min(1);")
    ],
    "a scan in the order from before a clear": [
        Edit("store/order.rs", "self.removals != removals || ", "")
    ],
    "a replaced initializer that a load forgets": [
        Edit("store/mod.rs", "sparse.initializer = initializer.clone();", "")
    ],
    "a pull ahead that misses other ranks' changes": [
        Edit("store/changes.rs", "pushes.iter().filter_map(", "pushes.iter().take(1).filter_map(")
    ],
    "a pull ahead that misses a write": [
        Edit("store/changes.rs", "{ part, .. } => parts.push(part),", "{ .. } => {}")
    ],
    "a pull ahead that misses a reset": [
        Edit("store/changes.rs", "Reset { .. } => return None,", "Reset { .. } => {}")
    ],
    "a pull ahead that misses an eviction": [
        Edit("store/changes.rs", "sparse.evict_after().is_some()", "false")
    ],
    "a pull ahead that misses a new row": [
        Edit(
            "store/changes.rs",
            "let sparse = store.sparse(table)",
            "changed.retain(|&at| rows[at as usize] != u32::MAX); let sparse = store.sparse(table)",
        )
    ],
    "a pull ahead that keeps a lost connection's rows": [
        Edit(
            "client/session/pulls.rs",
            "pull.filled.drain(..).chain(pull.unfilled.drain(..)).collect();",
            "pull.unfilled.drain(..).collect();",
        )
    ],
    "an update that trusts where a pull found a row": [
        Edit("store/sparse/update.rs", "key_of(values) == key && ", "")
    ],
    "a pull answered before its changed rows are updated": [
        Edit("store/step.rs", "let [first, later] =", "let [later, first] =")
    ],
    "a chunk staged before every rank's samples are known": [
        Edit(
            "shard/streams.rs",
            "(slot.push.is_streamed || slot.closed_as.is_some()) && !is_written",
            "!is_written",
        )
    ],
    "a rank that keeps its push when its staged chunks are dropped": [
        Edit("shard/streams.rs", "self.disconnect_ranks(Some(kept_connection));", "")
    ],
    "a save that nobody waits for": [
        Edit(
            "client/session/pushing.rs",
            "if may_make_checkpoint {",
            "if may_make_checkpoint && kind != StepKind::Save {",
        )
    ],
    "a checkpoint skipped although one shard has it": [
        Edit(
            "client/session/checkpoints.rs",
            "&& !self.peers.iter().any(|peer| peer.checkpoints.contains(&next))",
            "",
        )
    ],
    "a shard that skips a checkpoint by its own clock": [
        Edit(
            "shard/steps.rs",
            "self.ranks.iter().all(|(_, slot)| slot.push.may_skip_checkpoint)",
            "self.wants_pause()",
        )
    ],
    "a log that forgets the pushes before a skipped checkpoint": [
        Edit(
            "client/session/log.rs",
            "self.last_common_checkpoint.min(two_periods_ago)",
            "two_periods_ago",
        )
    ],
    "a worker that keeps its later ranks' pushes when it connects again": [
        Edit(
            "shard/membership.rs",
            "            slot.take_push();",
            "            if rank == ranks.start { slot.take_push(); }",
        )
    ],
    "an extra checkpoint that only one rank has agreed to": [
        Edit(
            "shard/steps.rs",
            "all(|(_, slot)| slot.close.agrees_to_checkpoint)",
            "any(|(_, slot)| slot.close.agrees_to_checkpoint)",
        )
    ],
    "an extra checkpoint that a restarted rank leaves out": [
        Edit(
            "client/session/checkpoints.rs",
            "peer.checkpoints.contains(&(step + 1))",
            "peer.checkpoints.contains(&u64::MAX)",
        )
    ],
    "a checkpoint that counts before it has a second copy": [
        Edit("storage/writing.rs", "let holder = self.holder();", "let holder = None;")
    ],
    "a second copy without its row files": [
        Edit(
            "storage/second_copy.rs",
            "while !copy.has(name) && self.catalog.is_intact(name) {",
            "while !copy.has(name) && name == FileName::Checkpoint(0) {",
        )
    ],
    "no fsync of a second copy": [
        Edit("storage/incoming.rs", "self.sink.sync().map_err(", "self.sink.flush().map_err(")
    ],
    "a holder that stores a damaged file": [
        Edit(
            "storage/incoming.rs",
            "self.has_failed_check || self.checker.finish(expected_crc).is_err()",
            "expected_crc == Some(0) && self.has_failed_check",
        )
    ],
    "a holder that keeps only the newest checkpoint": [
        Edit("storage/held.rs", " && !write.kept_versions.contains(earlier)", "")
    ],
    "an empty shard that does not look for its copy": [
        Edit(
            "storage/second_copy.rs",
            "if let copy_reply::Kind::HasLiveOwner(_) = reply {",
            "if body.len() > 0 { return Ok(FoundCopy::Nothing); }"
            " if let copy_reply::Kind::HasLiveOwner(_) = reply {",
        )
    ],
    "a partly restored shard that lists its checkpoints": [
        Edit("shard/copies.rs", ".or(self.copies.holder()) {", " {")
    ],
    "a holder's lost copies that are not restored": [
        Edit("storage/upkeep.rs", "self.refill_copy(&holder).await", "Ok(holder.owner < 9)")
    ],
    "a scrub that repairs nothing": [
        Edit("storage/upkeep.rs", "            self.is_protection_due = true;\n", "")
    ],
    "a holder that keeps quiet about a damaged copy": [
        Edit("storage/held.rs", "Ok(Some(HeldDone::Close(connection)))", "Ok(None)"),
        Edit("storage/held.rs", "ConnectionId(connection.0 + 1)", "connection"),
    ],
    "an exit before the last upload": [
        Edit(
            "shard/uploads.rs",
            "self.last_version.filter(|_| is_unstored && self.is_finished())",
            "self.last_version.filter(|_| is_unstored && self.uploads.running.is_none())",
        )
    ],
    "an upload that displaces a complete version before all shards have it": [
        Edit(
            "upload/writer.rs",
            "let mut kept = uploaded.complete(position);",
            "let mut kept = Vec::from_iter(versions.keys().rev().take(1).copied());",
        )
    ],
    "no parity for shared row files": [
        Edit(
            "storage/parity_cover.rs",
            "!seen.insert(FileName::from(file)) || is_irreplaceable",
            "seen.insert(FileName::from(file)) && is_irreplaceable",
        )
    ],
    "no parity for the first checkpoint": [
        Edit("storage/parity_cover.rs", " || self.catalog.versions().is_empty()", "")
    ],
    "no parity for the last checkpoint": [
        Edit("storage/parity_cover.rs", "staged.entry.is_last || ", ""),
        Edit("storage/parity_cover.rs", "= entry.is_last || ", "= "),
    ],
    "a parity file whose obsolete members are deleted": [
        Edit(
            "storage/catalog.rs",
            "                needed.extend(members.iter().map(|member| member.name));\n",
            "",
        )
    ],
    "a checkpoint that builds on a damaged row file": [
        Edit("storage/writing.rs", "&& can_go_back {", "&& can_go_back && false {"),
        Edit("shard/saving.rs", "if self.copies.report.must_rewrite_rows {", "if false {"),
    ],
    "a move that deletes the earlier generation before all shards have moved": [
        Edit(
            "shard/resharding.rs",
            "if Some(identity.name()) == request.target {",
            "if Some(identity.name()) == request.target { self.delete_earlier_generations();",
        )
    ],
    "a move that leaves the ranks' states behind": [
        Edit("storage/resharding/assembly.rs", "self.take_states(&header)?;", "")
    ],
    "a move that keeps outdated copies of rows": [
        Edit(
            "storage/resharding/assembly.rs",
            "header.row_files.iter().rev()",
            "header.row_files.iter()",
        )
    ],
    "a move that forgets replaced initializers": [
        Edit("storage/resharding/assembly.rs", "&header.initializers", "&Default::default()")
    ],
    "a move from an older version than the newest": [
        Edit(
            "client/session/planning.rs",
            "source_versions.last().copied()",
            "source_versions.first().copied()",
        )
    ],
    "a move that tries only one copy of a damaged file": [
        Edit(
            "storage/resharding/sources.rs",
            "*self.failures.entry(origin).or_default() += 1;",
            "*self.failures.entry(origin).or_default() += 99;",
        )
    ],
    "a store that drops the earlier generation before the new one is complete": [
        Edit("upload/writer.rs", "(kept.len() == KEPT_VERSIONS || is_finished)", "true")
    ],
    "a list that comes before its version": [
        Edit(
            "shard/membership.rs",
            " || self.state.expect_loaded().store.version() < version",
            " || version == u64::MAX",
        )
    ],
}


def find_stale_edits() -> list[str]:
    """Describes each edit whose text does not occur exactly once in the present source."""
    problems = []
    for name, edits in BUGS.items():
        for edit in edits:
            path = ROOT / "pserver/src" / edit.file
            count = path.read_text().count(edit.right) if path.exists() else 0
            if count != 1:
                problems.append(f"{name}: {edit.file} has {edit.right!r} {count} times, not once")
    return problems


def run_simulator_with(edits: list[Edit]) -> str | None:
    """Says how the simulator caught the bug, or returns None if it did not."""
    # The copies get new modification times, so that cargo rebuilds without the previous bug.
    shutil.copytree(
        ROOT / "pserver/src", COPY / "pserver/src", dirs_exist_ok=True, copy_function=shutil.copy
    )
    for edit in edits:
        path = COPY / "pserver/src" / edit.file
        path.write_text(path.read_text().replace(edit.right, edit.wrong))
    command = ["cargo", "test", "-p", "outrigger-pserver", "--lib", "no_fault", "--", "--nocapture"]
    environment = {"SEEDS": "0..20000", **os.environ, "RUST_BACKTRACE": "0"}
    run = subprocess.run(
        command, cwd=COPY, env=environment, capture_output=True, text=True, check=False
    )
    if run.returncode == 0:
        return None
    caught = re.search(r"panicked at .*\n(.*)[\s\S]*seed (\d+) failed", run.stderr)
    if not caught:
        sys.exit(f"error: the simulator did not run:\n{run.stderr}")
    return f"caught after {int(caught[2]) + 1} seeds: {caught[1][:100]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="only verify that each edit still applies exactly once"
    )
    parser.add_argument("words", nargs="*", help="plant only the bugs whose name has one of these")
    arguments = parser.parse_args()
    if problems := find_stale_edits():
        sys.exit("\n".join(f"error: {problem}; update this script" for problem in problems))
    if arguments.check:
        print(f"the edits of all {len(BUGS)} bugs apply")
        return 0

    names = [name for name in BUGS if any(word in name for word in arguments.words or [""])]
    if not names:
        sys.exit(f"error: no bug's name has any of {arguments.words}")
    shutil.copytree(ROOT, COPY, dirs_exist_ok=True, ignore=shutil.ignore_patterns("target", ".git"))
    missed = 0
    for name in names:
        verdict = run_simulator_with(BUGS[name])
        missed += verdict is None
        print(f"{name}: {verdict or 'NOT CAUGHT'}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
