"""The command `outrigger-pserver`."""

import argparse
import dataclasses
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from outrigger import _native
from outrigger._errors import Error, FatalError, UsageError
from outrigger._options import READERS, Settings

_DESCRIPTION = """Serves shards until their job has finished. It exits 0 then, 1 if a restart may
help, 2 for wrong flags, 3 if a restart cannot help, and 128 + N on signal N."""
_FLAGS = {
    "save_dir": "where checkpoints go; started again with the same folder, the pserver carries on",
    "port": "the first port; 0 picks free ones",
    "ports_num": "how many shards to run, each with the next port and a thread of its own",
    "ports_num_for_sparse": "how many more shards to run, for sparse tables alone",
    "memory_limit": "stop the job cleanly before this process uses more bytes, such as 64GiB",
    "rdma_tcp": "tcp or rdma; there is no fall-back from one to the other",
    "reconnect_timeout": "the seconds that a peer may stay away before it is given up",
    "spin_us": "how long to look for a quick answer before sleeping; 0 never spins",
    "job_name": "refuse peers that give another name",
    "token_file": "a file with the token that all peers must hold (default: $OUTRIGGER_TOKEN)",
}


def main() -> int:
    flags = _parser().parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # As `nohup` leaves it.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        _serve(flags)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 3 if isinstance(error, FatalError) else 1
    return 0


def _serve(flags: argparse.Namespace) -> None:
    _native.start_logging()
    settings = Settings(**{name: getattr(flags, name) for name in _FLAGS})
    network = settings.network(insecure=flags.insecure)
    host = network.local_host() if flags.host is None else flags.host
    first, shards = (host, settings.port), settings.shards_per_pserver
    pserver = _native.Pserver(
        network, first, shards, flags.save_dir, settings.memory_limit, patience=timedelta()
    )
    try:
        for address in pserver.addresses:
            _native.info(f"listening on {address}")
        pserver.wait()
    finally:
        pserver.stop()
    _native.info("the job has finished")


def _stop(number: int, _: object) -> NoReturn:
    print(f"error: stopped by {signal.Signals(number).name}", file=sys.stderr)
    sys.exit(128 + number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "outrigger-pserver", description=_DESCRIPTION, allow_abbrev=False
    )
    defaults = dataclasses.asdict(Settings())
    for name, meaning in _FLAGS.items():
        parser.add_argument(
            *dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]),
            type=_flag(READERS[name]),
            default=defaults[name],
            required=name == "save_dir",
            help=meaning + (" (default: %(default)s)" if defaults[name] else ""),
        )
    parser.add_argument(
        "--host", help="the address to listen on (default: loopback; with RDMA, the first device's)"
    )
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="listen beyond loopback without a token, and so trust whoever can connect",
    )
    parser.add_argument("--version", action="version", version=_native.VERSION)
    return parser


def _flag(read: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return read(text)
        except ValueError as problem:
            raise argparse.ArgumentTypeError(problem) from None

    return parse
