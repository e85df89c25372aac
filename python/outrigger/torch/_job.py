"""A PyTorch script's part in a job: how it joins, steps, finishes and leaves."""

import contextlib
from collections.abc import Callable, Sequence

import torch

from outrigger._errors import Error, UsageError
from outrigger._options import Settings
from outrigger._session import Session
from outrigger._tables import OptimizerSpec
from outrigger.torch._checkpoints import Checkpoints, Resume
from outrigger.torch._lookahead import Lookahead
from outrigger.torch._loops import USE_EPOCHS
from outrigger.torch._parameter_set import ParameterSet
from outrigger.torch._rows import Rows
from outrigger.torch._script_state import Kept
from outrigger.torch._table import EmbeddingTable, Link, Prefetched
from outrigger.torch._tensors import Keys


class Job:
    """One optimizer's session, parameters and checkpoints. It is the `Owner` of its tables."""

    def __init__(
        self,
        parameters: ParameterSet,
        optimizer: torch.optim.Optimizer,
        keep: Kept,
        settings: Settings,
        resume: Resume,
        stage: int,
    ) -> None:
        """Joins the job. `stage` counts the earlier optimizers that these tables have had."""
        self.parameters, self.settings, self.stage = parameters, settings, stage
        self.checkpoints = checkpoints = Checkpoints(parameters, optimizer, keep, resume, stage)
        self.loops = checkpoints.loops
        self.has_failed = self._is_joined = self._has_stepped = False
        self._has_kept, self._is_exact = bool(keep), resume == "exact"
        # Whether the script has loaded a checkpoint of its own over the job's.
        self._is_overridden = False

        self.session = session = Session({it.name: it.declared for it in parameters}, settings)
        checkpoints.session = session
        self.lookahead = Lookahead(session, checkpoints)
        parameters.connect(session)
        try:
            with session.closing_on_failure():
                first_state = checkpoints.first_state
                session.join(parameters.initial_pages, first_state, self._on_resume, joins_any=True)
                self._is_joined = True
                resumed = checkpoints.resumed
                if resumed and (resume == "never" or resumed.stage < stage):
                    self._start_over()
                elif stage and not resumed and session.is_resumable:
                    # A rerun of the script could give other first rows, so these must last.
                    session.save(checkpoints.state("running"))
                    checkpoints.mark_if_due()
        except BaseException:
            for table, parameter in parameters.tables.items():
                table.link = None
                parameter.restore_table()
            raise
        for table in parameters.tables:
            table.last_owner = self

    @property
    def steps(self) -> int:
        self.checkpoints.has_read_steps = True
        self.lookahead.uses += 1
        return self.loops.steps

    def step(self, specs: Callable[[], Sequence[OptimizerSpec]], *, is_skipped: bool) -> None:
        """Pushes the gradients, unless `is_skipped`. `specs` gives each parameter's optimizer."""
        session, checkpoints = self.session, self.checkpoints
        self.check_open()
        session.check_not_done()
        resumed = checkpoints.resumed
        if resumed and not self.loops.has_begun:
            # The script has a checkpoint of its own, or goes on from a paused job without loops.
            is_new = resumed.kind == "paused" and resumed.place and self.loops.is_new_step()
            if self._is_overridden or is_new:
                checkpoints.resumed = None
                self.loops.reset(None)
                if session.world_size > 1:
                    # This fails if only some ranks were restarted, and the others replay.
                    session.save(checkpoints.state("running"))
                checkpoints.mark_if_due()
        if self.loops.skips_step():
            return
        checkpoints.before_step()

        gradients, edited = {}, {}
        for parameter, spec in zip(self.parameters, specs(), strict=True):
            if not is_skipped and (gradient := parameter.gradient(spec)) is not None:
                gradients[parameter.number] = gradient
            if spec is not parameter.spec:
                edited[parameter.number] = spec
        writes = self.parameters.writes()
        session.push(
            None if is_skipped else gradients, checkpoints.state("running"), writes, edited
        )
        if not session.may_load_again:
            for parameter in self.parameters:
                parameter.forget_given()
        self._has_stepped = True
        dense = self.parameters.dense
        self.parameters.use_remote(
            [it for it in dense if writes or it.tensor.requires_grad or it.number in gradients]
        )
        checkpoints.after_step()
        self.lookahead.after_step()

    def finish(self) -> None:
        session, checkpoints = self.session, self.checkpoints
        self.check_open()
        self.loops.end_all()
        was_done, was_finished = session.is_done, session.is_finished
        if (
            was_done
            and checkpoints.resumed
            and (self.loops.has_begun or checkpoints.has_read_steps)
        ):
            checkpoints.at_target()
        if not was_done:
            checkpoints.load_files()
        session.finish(checkpoints.state("finished"), () if was_done else self.parameters.writes())
        self.loops.stop_skipping()
        checkpoints.resumed = None
        if not was_finished:
            self.parameters.use_remote()

    def leave(self, exception: BaseException | None) -> None:
        """Hangs up. Every step is saved first, unless `exception` may have cut one short."""
        session = self.session
        if not session.is_usable:
            return
        is_alone = session.world_size == 1
        is_good_exit = isinstance(exception, SystemExit) and not exception.code
        is_safe = session.is_finished or (is_alone and self.checkpoints.is_between_loops)
        has_failed = exception is not None and not (is_good_exit and is_safe)
        may_be_down = isinstance(exception, Exception) or session.was_interrupted
        self.has_failed = True
        try:
            with session.closing_on_failure():
                all_ranks_leave = not has_failed and self._pause()
                if not has_failed:
                    self._fetch_rows()
                elif is_alone and not (self.settings.pservers and may_be_down):
                    # Other ranks would hold a pull up, and a failure may be that of the pservers.
                    with contextlib.suppress(Error):
                        self._fetch_rows()
            session.close(has_failed=has_failed, all_ranks_leave=all_ranks_leave)
            self.has_failed = has_failed
        finally:
            self.lookahead.reset()
            for table, parameter in self.parameters.tables.items():
                table.link = None
                parameter.forget_given()

    def check_open(self) -> None:
        if self.session.is_closed:
            raise UsageError(
                "this optimizer is closed, or a later one has taken over its tables; "
                "make a new Optimizer, which continues with the same rows"
            )

    def note_loaded_state(self, steps: int) -> None:
        """Notes that the script loads an optimizer state, which was saved after `steps` steps.

        If that comes right after resuming, the script has a checkpoint of its own, and has loaded
        its weights too. They count in place of the job's, unless the script uses the job's
        checkpoint after all, through `keep` or a loop.
        """
        session, loops = self.session, self.loops
        if session.is_done or (loops.has_begun and loops.is_catching_up):
            return
        is_first = not (self._is_overridden or self._has_kept or self._has_stepped)
        if self.checkpoints.resumed and is_first and not loops.has_begun:
            self._is_overridden = True
            self.checkpoints.go_back_to_start()
            for parameter in self.parameters:
                if not parameter.is_edited():
                    parameter.go_back_to_given(self.settings.seed)
        session.steps = steps

    def check_copy(self) -> None:
        if self._is_exact and self.loops.is_repeating_earlier_code:
            raise UsageError(
                "the restarted script copies a table on its way back to the checkpoint, where the "
                f"table had other rows the first time; {USE_EPOCHS}, and copy at an epoch's end, or "
                "give resume='any_batches' to copy the checkpoint's rows here"
            )

    def check_replace(self, table: EmbeddingTable, rows: Rows) -> None:
        self.parameters.tables[table].check_replace(rows)

    def note_new_file(self) -> None:
        self.checkpoints.note_new_file()

    def note_lookup(self) -> None:
        self.checkpoints.note_lookup()

    def take_prefetched(self, number: int, keys: Keys) -> Prefetched | None:
        return self.lookahead.take(number, keys)

    def _on_resume(self) -> None:
        self.lookahead.reset()
        for table, parameter in self.parameters.tables.items():
            table.link = Link(self.session, parameter.number, self)
        self._is_overridden = False
        self.checkpoints.resume(is_first=not self._is_joined)

    def _start_over(self) -> None:
        """Replaces whatever the job has trained with the weights that rank 0 began with."""
        session, checkpoints = self.session, self.checkpoints
        if session.is_finished:
            session.check_not_done()
        for parameter in self.parameters:
            parameter.go_back_to_given(self.settings.seed)
            parameter.check_state({})
            parameter.pending_state = {}
        session.steps, session.is_done, checkpoints.resumed = 0, False, None
        self.loops.reset(None)
        checkpoints.load_files()
        writes = self.parameters.writes() if session.rank == 0 else []
        session.save(checkpoints.state("running"), writes)
        self.parameters.use_remote()
        checkpoints.mark_if_due()

    def _pause(self) -> bool:
        """Saves every step of a job that has not finished. Says whether all ranks did so together."""
        session, checkpoints = self.session, self.checkpoints
        self.loops.end_all()
        resumed = checkpoints.resumed
        if (
            session.is_finished
            or not session.is_resumable
            or (resumed and resumed.stage > self.stage)
        ):
            return False
        # A rank without batches must still take part, unless the job is paused already.
        is_training = not resumed or (resumed.kind == "running" and self.loops.has_begun)
        if not (is_training or session.is_done):
            return False
        state, writes = checkpoints.pause()
        if session.world_size > 1:
            session.wait_for_all(state, writes)
            writes = ()
        session.save(state, writes)
        if session.world_size > 1:
            # The other ranks may have taken more steps.
            self.parameters.refresh()
        return True

    def _fetch_rows(self) -> None:
        for table in self.parameters.tables:
            table.fetch_rows(may_spill=not self.settings.pservers)
