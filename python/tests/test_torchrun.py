"""Two ranks under torchrun, whose processes are killed while they look ahead."""

import json

import pytest

from processes import SCRIPTS, TORCHRUN, free_port


class Job:
    def __init__(self, start, pserver, folder, flags):
        self.folder, self.pservers = folder, [pserver(), pserver()]
        folder.mkdir()
        self.torchrun = start(
            *TORCHRUN,
            *("--nproc-per-node=2", "--max-restarts=2", f"--master-port={free_port()}"),
            *(SCRIPTS / "ranks.py", folder, *flags),
            OUTRIGGER_PSERVERS=",".join(it.address for it in self.pservers),
        )

    def finish(self):
        """Waits for the job's end. Returns each key of the results, with every rank's value."""
        for process in (self.torchrun, *(it.process for it in self.pservers)):
            process.finish()
        ranks = [json.loads((self.folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]
        return {key: [rank[key] for rank in ranks] for key in ranks[0]}


@pytest.mark.parametrize("ddp", [[], ["--ddp"]], ids=["dense on the pservers", "dense under DDP"])
def test_killed_pservers_and_ranks_do_not_change_the_bits(start, pserver, tmp_path, ddp):
    def job(name, *flags):
        return Job(start, pserver, tmp_path / name, [*ddp, *flags])

    undisturbed = job("undisturbed").finish()
    assert len(set(undisturbed["model"])) == 1
    assert undisturbed["attempt"] == undisturbed["reconnects"] == [0, 0]

    disturbed = job("pservers", "--lookahead", "--pause", 14, 27, "--barrier", 27)
    for step, victim in zip((14, 27), disturbed.pservers, strict=True):
        disturbed.torchrun.wait_for(f"paused at step {step}")
        if step == 27:
            disturbed.torchrun.wait_for("rank 1 enters the barrier")
        victim.restart()
        (disturbed.folder / f"go-{step}").touch()
    result = disturbed.finish()
    assert result["model"] == undisturbed["model"]
    assert result["attempt"] == result["restarts"] == [0, 0]
    assert result["shard_restarts"] == [2, 2] and min(result["replayed_steps"]) > 0

    # Rank 1 dies in the first attempt, and rank 0 in the second.
    result = job("ranks", "--lookahead", "--kill", 15, 36).finish()
    assert result["model"] == undisturbed["model"]
    assert result["attempt"] == [2, 2] and result["resumed_at"] in ([29, 29], [30, 30])
