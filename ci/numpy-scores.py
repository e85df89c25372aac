"""Runs the Python program of docs/saved-models.md on an export, and compares it with `predict`."""

import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ROWS = 2000
TOLERANCE = 1e-5


def table(cities: int) -> str:
    """Some ages are missing, one column never varies, and two hold the same values."""
    generator = random.Random(cities)
    lines = ["Age,home,year,work,label"]
    for row in range(ROWS):
        age, home, work = (generator.randrange(limit) for limit in (80, cities, cities))
        label = int(age / 80 + home % 2 - work % 3 / 2 > generator.random())
        lines.append(f"{age if row % 9 else ''},Köln {home},2017,Köln {work},{label}")
    return "\n".join(lines)


def main() -> None:
    outrigger = Path(sys.argv[1]).resolve()
    (program,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/saved-models.md").read_text())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*command: str | Path) -> str:
            return subprocess.check_output(command, cwd=folder, text=True, timeout=300)

        (folder / "train.csv").write_text(table(cities=20))
        (folder / "new.csv").write_text(table(cities=25))
        (folder / "output").mkdir()
        model, config = "output/model.safetensors", ROOT / "examples/ctr.toml"
        run(outrigger, "train", "--config", config, "--train_data=train.csv", "--save_dir=job")
        run(outrigger, "export", "--save_dir=job", "--output", model)
        ours = run(outrigger, "predict", "--model", model, "--data=new.csv").split()
        run(sys.executable, "-c", program)
        theirs = (folder / "scores.txt").read_text().split()

    differences = [abs(float(a) - float(b)) for a, b in zip(ours, theirs, strict=True)]
    print(f"{len(differences)} scores differ by at most {max(differences):.1e}")
    if len(set(ours)) < ROWS / 2 or not all(each < TOLERANCE for each in differences):
        sys.exit("the documented program does not give predict's scores")


if __name__ == "__main__":
    main()
