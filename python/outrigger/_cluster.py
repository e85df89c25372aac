"""The shards that a rank dials, and the pserver that it runs itself if none is named."""

import dataclasses
import shutil
import tempfile
from datetime import timedelta
from pathlib import Path

from outrigger import _native
from outrigger._errors import UsageError
from outrigger._options import Settings

_FOLDER = "local-pserver"
# A killed trainer's data loaders hold its ports and locks until they notice, which takes 5 s.
_ORPHANS_SECONDS = 8.0


class Cluster:
    def __init__(self, settings: Settings) -> None:
        self.pserver: _native.Pserver | None = None
        self._scratch: Path | None = None
        if settings.pservers and settings.memory_limit is not None:
            raise UsageError(
                "memory_limit bounds a pserver, and this rank runs none; give it to each pserver"
            )
        if not settings.pservers and settings.world_size > 1:
            if settings.local_job is None:
                raise UsageError(
                    f"{settings.world_size} ranks that may be on several hosts need pservers; start "
                    "`outrigger-pserver`, and name it in pservers= or OUTRIGGER_PSERVERS"
                )
            # Or a rank would join another job that happens to have the port.
            name = settings.job_name or settings.local_job
            settings = dataclasses.replace(settings, job_name=name)
        self.network = settings.network()

        count = settings.shards_per_pserver
        if settings.world_size == 1 and not settings.pservers:
            self.network = self.network.private()
            pservers = [self._serve(settings, port=0)]
        else:
            entries = settings.pservers or [self.network.local_host()]
            pservers = [self.network.shards(entry, settings.port, count) for entry in entries]
            if settings.rank == 0 and not settings.pservers:
                self._serve(settings, settings.port)
        self.shards = (
            [shard for own in pservers for shard in own[: settings.ports_num]],
            [shard for own in pservers for shard in own[settings.ports_num :]],
        )

    def close(self) -> None:
        if self.pserver:
            self.pserver.stop()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _serve(self, settings: Settings, port: int) -> list[str]:
        save_dir = settings.save_dir
        if save_dir is None:
            _native.info("with neither pservers nor a save_dir, the tables end with this process")
            save_dir = self._scratch = Path(tempfile.mkdtemp(prefix="outrigger-"))
        host, count = self.network.local_host(), settings.shards_per_pserver
        patience = timedelta(seconds=min(_ORPHANS_SECONDS, settings.reconnect_timeout))
        folder = save_dir / _FOLDER
        try:
            self.pserver = _native.Pserver(
                self.network, (host, port), count, folder, settings.memory_limit, patience
            )
        except BaseException:
            self.close()
            raise
        return self.pserver.addresses
