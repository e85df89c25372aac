"""The example, and what the documentation shows."""

import difflib
import doctest
import re
import sys
from pathlib import Path

import pytest
import torch

import outrigger.torch
from processes import TORCHRUN, free_port

PACKAGE = Path(__file__).parents[1]
PLAIN, EXAMPLE = (PACKAGE / "examples" / f"recommender{it}.py" for it in ("_plain", ""))
MANUAL = (PACKAGE.parent / "docs" / "pytorch.md").read_text()


def aucs(process):
    return [float(auc) for auc in re.findall(r"test AUC (0\.\d{4})", process.finish())]


def test_the_manual_opens_with_the_examples_whole_diff_of_at_most_ten_lines():
    def changes(lines):
        return [line for line in lines if re.match(r"[+-](?![+-])", line)]

    real = changes(difflib.unified_diff(*(it.read_text().splitlines() for it in (PLAIN, EXAMPLE))))
    language, shown = re.search(r"```(\w+)\n(.*?)```", MANUAL, re.DOTALL).groups()
    assert (language, changes(shown.splitlines())) == ("diff", real)
    assert 0 < len(real) <= 10


def test_the_example_learns_as_well_as_the_plain_script_alone_and_under_torchrun(start):
    plain, alone = start(sys.executable, PLAIN), start(sys.executable, EXAMPLE)
    [expected] = aucs(plain)
    assert expected > 0.70
    assert aucs(alone) == pytest.approx([expected], abs=0.005)
    port = free_port(2)
    ranks = ["--nproc-per-node=2", f"--master-port={port}"]
    first, second = aucs(start(*TORCHRUN, *ranks, EXAMPLE, OUTRIGGER_PORT=port + 1))
    assert first == second == pytest.approx(expected, abs=0.005)


def test_the_manuals_numpy_script_learns(start):
    [script] = re.findall(r"```python\n(import numpy.*?)```", MANUAL, re.DOTALL)
    start(sys.executable, "-c", f"{script}assert abs(error).mean() < 0.1").finish()


@pytest.mark.parametrize("documented", [outrigger.Client, outrigger.torch])
def test_the_docstrings_examples_run(documented):
    names = {"outrigger": outrigger, "torch": torch}
    test = doctest.DocTestParser().get_doctest(documented.__doc__, names, "", None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert (failed, attempted) == (0, 2)
