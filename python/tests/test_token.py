"""The default token, between real Unix users that have no account."""

import os
import pwd
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from processes import OUTRIGGER

AS_ROOT = [] if os.geteuid() == 0 else ["sudo", "-n", "--preserve-env=PYTHONPATH"]
# The package and the command are opened first, since the other user may be unable to reach them.
PRELUDE = """
import locale, os, shutil, sys, outrigger
os.environ.pop("OUTRIGGER_TOKEN_DIR", None)
os.chdir("{folder}")
command = os.open("{command}", os.O_RDONLY)
os.setgroups([]); os.setgid({user}); os.setuid({user})
"""
PSERVER = 'os.execve(command, ["outrigger", "pserver", *sys.argv[1:]], os.environ)'
CLIENT = """
try:
    with outrigger.Client({{}}, pservers="{address}") as client:
        client.finish()
except outrigger.UsageError as error:
    print(error)
    sys.exit(2)
"""


def unused_user_id():
    accounts = {entry.pw_uid for entry in pwd.getpwall()}
    while True:
        user = random.randrange(30_000, 60_000)
        if user not in accounts and not Path(f"/tmp/outrigger-token-{user}-0").exists():
            return user


@pytest.fixture
def users():
    """Two functions, each of which gives the command that runs a script as one made-up user."""
    try:
        subprocess.run([*AS_ROOT, sys.executable, "-c", "import os; os.setuid(30000)"], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("a second Unix user needs root or `sudo -n`")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o777)

        def command_for(user):
            prelude = PRELUDE.format(folder=folder, user=user, command=OUTRIGGER)
            return lambda script: [*AS_ROOT, sys.executable, "-P", "-c", prelude + script]

        commands = {user: command_for(user) for user in (unused_user_id(), unused_user_id())}
        yield list(commands.values())
        for user, command in commands.items():
            paths = ["shards", f"/tmp/outrigger-token-{user}-0"]
            subprocess.run(command(f"for it in {paths}: shutil.rmtree(it, True)"), check=True)


def test_only_the_same_user_joins_a_job_without_a_token(users, start):
    owner, other = users
    flags = ["--save_dir", "shards", "--port", 0, "--reconnect_timeout", 120]
    pserver = start(*owner(PSERVER), *flags)
    client = CLIENT.format(address=pserver.wait_for(r"listening on (\S+)\n")[1])
    assert "the token is wrong" in start(*other(client)).finish(2)
    start(*owner(client)).finish()
    pserver.finish()
