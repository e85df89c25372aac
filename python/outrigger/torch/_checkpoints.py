"""Gets a script's state into the job's checkpoints, and restores it from them.

A checkpoint must hold the state at a place from which the script can go on. That is rarely inside
`step()`, since the rest of the loop's body is still to come. So the state is *marked* at the next
boundary between two iterations, and a filler step of its own carries it to the checkpoint. If another
step comes before any boundary, the mark from the end of the previous step is used.

The filler is taken when the next real step begins. It can thus record which batch came next, and a
resumed script is checked against that.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import torch

from outrigger._errors import UsageError
from outrigger._session import Session, State, Writes
from outrigger.torch import _generators, _groups
from outrigger.torch._loops import Loops
from outrigger.torch._parameter_set import ParameterSet
from outrigger.torch._parameters import DenseParameter
from outrigger.torch._saved_state import Kind, SavedState, SmallState
from outrigger.torch._script_state import Kept, ScriptState

Resume: TypeAlias = Literal["exact", "any_batches", "never"]


@dataclasses.dataclass
class _Mark:
    """The script's state for a checkpoint, and the changes to weights that were pending then."""

    saved: SavedState
    writes: Writes
    is_at_boundary: bool


class Checkpoints:
    """It also listens to the script's loops."""

    session: Session

    def __init__(
        self,
        parameters: ParameterSet,
        groups: Callable[[], list[dict[str, Any]]],
        keep: Kept,
        resume: Resume,
        stage: int,
    ) -> None:
        self._parameters, self._groups, self._resume, self._stage = (
            parameters,
            groups,
            resume,
            stage,
        )
        self.script = ScriptState(keep, parameters.tables)
        self.loops = Loops(self, self.script.generators)
        self.has_read_steps = False
        # The checkpoint that the script has resumed from and not gone beyond, without its models.
        self.resumed: SavedState | None = None
        self._resumed_steps = 0
        self._mark: _Mark | None = None
        # The pages of the pending row files that the pservers have already.
        self._loaded_pages = 0
        # Whether a step has ended, and neither a lookup nor a boundary has followed.
        self._is_after_step = False
        self._has_late_optimizer = False
        self._has_dropped_edits = False
        for optimizer in self.script.optimizers:
            optimizer.register_step_pre_hook(self._note_other_step)
        self.first_state = self._save("running").pack()

    def resume(self, *, is_first: bool) -> None:
        """Takes up the checkpoint that the session has just joined, or has gone back to."""
        session, saved = self.session, self.script.unpack(self.session.state)
        self.resumed = None if session.is_new else dataclasses.replace(saved, models={})
        self._resumed_steps = session.steps
        self._is_after_step = self._has_late_optimizer = self._has_dropped_edits = False
        # A later optimizer has taken over this job, so this one's training is over.
        session.is_done |= saved.stage > self._stage
        if saved.stage != self._stage or (is_first and (session.is_new or self._resume == "never")):
            self.loops.reset(None, is_over=session.is_done)
            self._restore_weights({})
            return
        self.script.check_names(saved)
        self._restore_script(saved, needs_schedulers=False)
        place = None if session.is_done else saved.place
        self.loops.reset(place, is_paused=saved.kind == "paused", is_over=session.is_done)
        self._restore_weights(saved.files, saved.loaded_pages)

    def go_back_to_start(self) -> None:
        """Undoes what resuming has done to the generators and the groups."""
        assert self.resumed
        first = self.script.unpack(self.first_state)
        states = self.resumed.place[0].start if self.resumed.place else self.resumed.generators
        if "torch" in states and torch.get_rng_state().equal(states["torch"]):
            _generators.set_states(first.generators, {})
        self._restore_small_state(first.small, needs_schedulers=False)
        self._has_dropped_edits = True

    def before_step(self) -> None:
        """Checks a step that is about to be pushed, and takes the filler steps before it."""
        session, mark = self.session, self._mark
        if self._has_late_optimizer and session.is_resumable:
            raise UsageError(
                "an optimizer in keep= steps after this one, so a checkpoint would miss its update; "
                "call this step() last, or take each step in a loop over remaining()"
            )
        if self.resumed:
            self._check_first_step(self.resumed)
        if mark:
            mark.saved.next_batch = self._digest_of_batch()
            mark.saved.next_small = None if mark.is_at_boundary else self._small_state()
        if self._parameters.files():
            if not mark:
                raise UsageError("load_rows() came in the middle of a step; call it after the step")
            self._load_files(mark.saved)
            mark.writes = ()
        if mark and session.native.needs_state():
            session.fill(mark.saved.pack, mark.writes)
        self._mark = None

    def after_step(self) -> None:
        self._is_after_step = True
        self.mark_if_due()

    def mark_if_due(self, *, is_at_boundary: bool = False) -> None:
        """Marks the script's state if the next step makes a checkpoint, or may do so."""
        session, loops, self._mark = self.session, self.loops, None
        if loops.is_catching_up or session.is_done:
            return
        if self._parameters.files():
            if not loops.has_begun:
                self._mark = _Mark(self._save("running"), (), is_at_boundary=False)
        elif session.native.needs_state():
            self._mark = _Mark(self._save("running"), self._parameters.writes(), is_at_boundary)

    def note_new_file(self) -> None:
        self._loaded_pages = 0
        self.mark_if_due()

    def note_lookup(self) -> None:
        """Notes a lookup for training. In a script without loops, it shows that a step has begun."""
        self._is_after_step, resumed = False, self.resumed
        if resumed and not self._has_dropped_edits and not self.loops.has_begun:
            self._has_dropped_edits = True
            is_seeking = resumed.kind == "running" and not resumed.place and self._seeks()
            if is_seeking and self._resumed_steps and self._parameters.is_edited():
                # The script made these edits before the checkpoint too, which thus has them.
                self.session.steps = self._resumed_steps
                edited = [it for it in self._parameters.dense if it.is_edited()]
                self._restore_weights(resumed.files, resumed.loaded_pages, edited)

    def load_files(self) -> None:
        """Streams any pending row files to the pservers, from a place that can be resumed."""
        if self._parameters.files() and not self.loops.is_catching_up:
            self._load_files(self._save("running"))
            self._mark = None

    def state(self, kind: Kind) -> State:
        """The state for a step that makes a checkpoint right where the script is."""
        if self.loops.is_catching_up or (self.resumed and self.session.is_done):
            # The script has not gone beyond its checkpoint, as when it only tests the model.
            return lambda: self.session.state
        return lambda: self._save(kind).pack()

    def at_boundary(self) -> None:
        self._is_after_step = self._has_late_optimizer = False
        if self.session.is_usable and not self.session.is_done:
            self.load_files()
            # Later boundaries are no better, and may have gradients that are being accumulated.
            if self._mark is None or not self._mark.is_at_boundary:
                self.mark_if_due(is_at_boundary=True)

    def at_skipped_loop(self) -> None:
        # What follows the loop may count it as an epoch without progress, again and again.
        assert self.resumed
        self.script.restore_small_state(self.resumed.small, needs_schedulers=False)

    def at_target(self, *, with_generators: bool) -> None:
        saved = self.script.unpack(self.session.state)
        self.session.steps = self._resumed_steps
        if not with_generators:
            saved.generators = {}
        self._restore_script(saved, needs_schedulers=True)
        self._restore_weights(saved.files, saved.loaded_pages)

    def _load_files(self, saved: SavedState) -> None:
        parameters = self._parameters
        others = parameters.writes()
        files, pages = parameters.files(), parameters.file_pages()
        pairs = itertools.pairwise(itertools.chain(pages, [None]))
        for count, (page, following) in itertools.islice(
            enumerate(pairs, 1), self._loaded_pages, None
        ):
            assert page is not None
            saved.files, saved.loaded_pages = ({}, 0) if following is None else (files, count)
            self.session.fill(saved.pack, [*others, *page], "load")
            others = []
        for parameter in parameters.tables.values():
            parameter.forget_file()
        self._loaded_pages = 0

    def _restore_script(self, saved: SavedState, *, needs_schedulers: bool) -> None:
        self.script.restore_models(saved)
        self._restore_small_state(saved.small, needs_schedulers=needs_schedulers)
        _generators.set_states(saved.generators, self.script.generators)
        kept = [it for own in self.script.optimizers for it in _groups.parameters_of(own)]
        for tensor in (*kept, *(it.tensor for it in self._parameters)):
            tensor.grad = None

    def _restore_small_state(self, small: SmallState, *, needs_schedulers: bool) -> None:
        self.script.restore_small_state(small, needs_schedulers=needs_schedulers)
        for group, entries in zip(self._groups(), small.groups, strict=False):
            group.update(entries)

    def _restore_weights(
        self,
        files: dict[int, str],
        loaded_pages: int = 0,
        dense: list[DenseParameter] | None = None,
    ) -> None:
        """Drops the script's edits, and takes up a load that was under way."""
        self._parameters.use_remote(dense)
        self._parameters.map_files(files)
        self._loaded_pages = loaded_pages
        self.mark_if_due()

    def _check_first_step(self, resumed: SavedState) -> None:
        """Refuses the first step after a resume, unless it is the one that followed the checkpoint."""
        if self._resume == "exact" and resumed.kind == "running" and self._resumed_steps:
            if not resumed.place and not self._seeks():
                raise UsageError(
                    f"the job resumes at step {self._resumed_steps}, and this script would start "
                    "from its first batch; loop over optimizer.remaining(batches), seek by "
                    "optimizer.steps, or give resume='never' to start the job over"
                )
            if resumed.next_batch not in (None, self._digest_of_batch()):
                raise UsageError(
                    f"step {self._resumed_steps} has other keys or random numbers than before the "
                    "restart; seed the script, shuffle a copy of the data in each epoch, and put "
                    "private generators into keep=, or give resume='any_batches' to go on like this"
                )
        if resumed.next_small:
            self._restore_small_state(resumed.next_small, needs_schedulers=True)
        elif not resumed.place:
            # The script has made its schedulers since it resumed.
            only_rates = dataclasses.replace(resumed.small, kept=self._small_state().kept)
            self._restore_small_state(only_rates, needs_schedulers=False)
        self.resumed = None

    def _seeks(self) -> bool:
        """Whether the script has some way to know where the job has resumed."""
        return self.has_read_steps or self.script.may_hold_a_place

    def _digest_of_batch(self) -> str:
        generator = hashlib.sha256(torch.get_rng_state().numpy().tobytes())
        return self._parameters.digest_of_keys() + generator.hexdigest()

    def _note_other_step(self, *_: object) -> None:
        self._has_late_optimizer |= self._is_after_step and bool(self._parameters.tables)

    def _small_state(self) -> SmallState:
        return self.script.small_state([_groups.editable(group) for group in self._groups()])

    def _save(self, kind: Kind) -> SavedState:
        loops = self.loops
        place = loops.place() if loops.has_begun else None
        generators = _generators.get_states(self.script.generators)
        if kind == "paused" and loops.exit:
            place, generators = loops.exit, loops.exit_states
        models, small = self.script.models(), self._small_state()
        return SavedState(kind, models, small, generators, place, self._stage)
