"""The command `outrigger-pserver`, which runs the same code as `outrigger pserver`."""

import argparse
import dataclasses
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from outrigger import _native, _values
from outrigger._errors import Error, FatalError, UsageError
from outrigger._options import READERS, Settings

_DESCRIPTION = """Serves shards until their job has finished. It exits 0 then, 1 if a restart may
help, 2 for wrong flags, 3 if a restart cannot help, and 128 + N on signal N."""
# The flags that are also options of a client, with their help.
_SHARED_FLAGS = {
    "save_dir": "where checkpoints go; started again with the same folder, the pserver carries on",
    "port": "the first port; 0 picks free ones",
    "ports_num": "how many shards to run, each with the next port and a thread of its own",
    "ports_num_for_sparse": "how many more shards to run, for sparse tables alone",
    "memory_limit": "stop the job cleanly before this process uses more bytes, such as 64GiB",
    "rdma_tcp": "tcp or rdma; there is no fall-back from one to the other",
    "reconnect_timeout": "the seconds that a peer may stay away before it is given up",
    "spin_us": "how long to look for a quick answer before sleeping; 0 never spins",
    "job_name": "refuse peers that give another name",
    "token_file": "a file with the token that all peers must hold "
    "(default: $OUTRIGGER_TOKEN, or else this user's own)",
}


def main() -> int:
    flags = _parser().parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under `nohup`, SIGHUP stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        _native.start_logging()
        settings = Settings(**{name: getattr(flags, name) for name in _SHARED_FLAGS})
        _native.run_pserver(settings, flags)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return _exit_status(error)
    return 0


def _exit_status(error: Error) -> int:
    if isinstance(error, UsageError):
        return 2
    if isinstance(error, FatalError):
        return 3
    return 1


def _stop(number: int, _: object) -> NoReturn:
    print(f"error: stopped by {signal.Signals(number).name}", file=sys.stderr)
    sys.exit(128 + number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "outrigger-pserver", description=_DESCRIPTION, allow_abbrev=False
    )
    defaults = dataclasses.asdict(Settings())
    for name, meaning in _SHARED_FLAGS.items():
        parser.add_argument(
            *_spellings(name),
            type=_for_argparse(READERS[name]),
            default=defaults[name],
            required=name == "save_dir",
            help=meaning + (" (default: %(default)s)" if defaults[name] else ""),
        )
    parser.add_argument(
        *_spellings("num_trainers"),
        type=_for_argparse(READERS["world_size"]),
        help="refuse trainers of a job with another number of them",
    )
    parser.add_argument(
        *_spellings("metrics_port"),
        type=_for_argparse(_values.whole(0, 65535)),
        help="serve metrics for Prometheus on this port, over HTTP; 0 picks a free one",
    )
    address = parser.add_mutually_exclusive_group()
    address.add_argument(
        "--host", help="the address to listen on (default: loopback; with RDMA, the first device's)"
    )
    address.add_argument(
        "--nics", help="listen on the address of each of these interfaces; empty for all addresses"
    )
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="listen beyond loopback without a token, and so trust whoever can connect",
    )
    parser.add_argument("--version", action="version", version=_native.VERSION)
    return parser


def _spellings(name: str) -> list[str]:
    """The flag with underscores, and also with dashes if that differs."""
    if "_" not in name:
        return [f"--{name}"]
    return [f"--{name}", f"--{name.replace('_', '-')}"]


def _for_argparse(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wraps an option's reader, so that argparse shows the reader's own message."""

    def parse(text: str) -> Any:
        try:
            return read(text)
        except ValueError as problem:
            raise argparse.ArgumentTypeError(problem) from None

    return parse
