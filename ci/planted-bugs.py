#!/usr/bin/env python3
"""Plants one bug at a time in a copy of the pserver, and expects the simulator to catch each."""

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
    file: str
    right: str
    wrong: str


BUGS = {
    # The trainer's pull overtakes its replay, and the shard answers at whatever version it has.
    "a pull answered in mid-replay": [
        Edit(
            "client/session/mod.rs",
            "if let Some(push) = self.log.next(cursor, shard) {",
            "let overtakes = cursor.step + 1 < self.log.step()"
            " && peer.question.as_ref().is_some_and(|question| !question.is_sent);"
            " if !overtakes && let Some(push) = self.log.next(cursor, shard) {",
        ),
        Edit(
            "shard/reads.rs",
            "store.version() == pull.version",
            "store.version() + 1 != pull.version",
        ),
    ],
    # The replay starts one step early, and the shard takes the old push for the present one.
    "a push applied twice": [
        Edit(
            "client/session/joining.rs",
            "Cursor::at(version)",
            "Cursor::at(version.saturating_sub(1).max(self.log.first()))",
        ),
        Edit("shard/steps.rs", "push.step < store.version() || ", ""),
    ],
    "sums in arrival order": [
        Edit("store/step.rs", "pub state: Buf,", "pub state: Buf, pub at: Option<Instant>,"),
        Edit("store/step.rs", "use hashbrown", "use std::time::Instant; use hashbrown"),
        Edit("checkpoint/tests.rs", "weight: 1,", "weight: 1, at: None,"),
        Edit(
            "shard/steps.rs",
            "seat.push.weight = close.weight;",
            "seat.push.weight = close.weight; seat.push.at = Some(self.now);",
        ),
        Edit(
            "store/step.rs",
            "for (rank, push) in (0..).zip(pushes) {",
            "let mut pushes: Vec<_> = (0..).zip(pushes).collect();"
            " pushes.sort_by_key(|(_, push)| push.at); for (rank, push) in pushes {",
        ),
    ],
    "no fsync of the file": [Edit("checkpoint/folder.rs", "file.sync()?;", "")],
    "no fsync of the folder": [Edit("checkpoint/folder.rs", "self.files.sync()\n", "Ok(())\n")],
    "no fsync of a row file": [
        Edit("checkpoint/row_file.rs", "sink.sync().map(", "io::Write::flush(&mut sink).map(")
    ],
    "a row that changes before its checkpoint has copied it": [
        Edit("store/journal.rs", "|next| row >= next)", "|next| row < next)")
    ],
    "an expired row that lives until it is swept": [
        Edit("store/sparse.rs", " || now.has_expired(values, evict_after) {", " {")
    ],
    "a claim that keeps the old push": [Edit("shard/membership.rs", "seat.drop_push();", "")],
}


def hunt(edits: list[Edit]) -> str | None:
    """How the simulator caught the bug, or None if it did not."""
    # With new times on the files, so that cargo sees the last bug go.
    shutil.copytree(
        ROOT / "pserver/src", COPY / "pserver/src", dirs_exist_ok=True, copy_function=shutil.copy
    )
    for edit in edits:
        path = COPY / "pserver/src" / edit.file
        source = path.read_text()
        if source.count(edit.right) != 1:
            sys.exit(f"error: {edit.file} no longer has {edit.right!r} once; update this script")
        path.write_text(source.replace(edit.right, edit.wrong))
    command = ["cargo", "test", "-p", "outrigger-pserver", "--lib", "no_fault", "--", "--nocapture"]
    environment = os.environ | {"SEEDS": "0..20000", "RUST_BACKTRACE": "0"}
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
    shutil.copytree(ROOT, COPY, dirs_exist_ok=True, ignore=shutil.ignore_patterns("target", ".git"))
    missed = 0
    for name, edits in BUGS.items():
        verdict = hunt(edits)
        missed += verdict is None
        print(f"{name}: {verdict or 'NOT CAUGHT'}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
