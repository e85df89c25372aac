"""Ranks that `torch.multiprocessing.spawn` has started, against PyTorch's DDP."""

import sys

from processes import SCRIPTS, free_port


def test_spawned_ranks_give_the_results_of_plain_ddp(start, tmp_path):
    # A table's first optimizer, its second one and the NumPy client each take a port.
    script = start(sys.executable, SCRIPTS / "spawned.py", tmp_path, OUTRIGGER_PORT=free_port(3))
    assert script.finish().count("agrees with PyTorch") == 2 * 8
