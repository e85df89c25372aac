"""The command `outrigger-pserver`, which replaces its own process with `outrigger pserver`."""

import os
import sys
from pathlib import Path


def main() -> int:
    # Installers put both commands in one folder. The PATH may have another build's, or none.
    command = Path(sys.argv[0]).resolve().with_name("outrigger")
    try:
        os.execv(command, [str(command), "pserver", *sys.argv[1:]])
    except OSError as cause:
        print(
            f"error: cannot run {command}: {cause.strerror}; install outrigger-ps again with pip",
            file=sys.stderr,
        )
        return 3
