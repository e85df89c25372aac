"""Gets a script's state into the job's checkpoints, and restores it from them.

A checkpoint must hold the state at a place from which the script can go on. That is rarely inside
`step()`, since the rest of the loop's body is still to come. So the state is *marked* at the next
boundary between two iterations, and a filler step of its own carries it to the checkpoint. If another
step comes before any boundary, the mark from the end of the previous step is used.

The filler is taken when the next real step begins. It can thus record which batch came next, and a
resumed script is checked against that.

A script without loops has no boundaries. What it does between two steps is saved at the next step's
first lookup, and is restored at the same moment after a restart.
"""

import contextlib
import dataclasses
import hashlib
import itertools
from typing import Any, Literal, TypeAlias

import torch

from outrigger import _native
from outrigger._errors import Error, UsageError
from outrigger._session import Session, State, Writes
from outrigger.torch import _generators
from outrigger.torch._loops import Loops, Place
from outrigger.torch._parameter_set import ParameterSet, are_alike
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
    """Marks and restores one script's state, as the `Listener` of its loops."""

    session: Session

    def __init__(
        self,
        parameters: ParameterSet,
        optimizer: torch.optim.Optimizer,
        keep: Kept,
        resume: Resume,
        stage: int,
    ) -> None:
        self._parameters, self._resume, self._stage = parameters, resume, stage
        self.script = ScriptState(optimizer, keep, parameters.tables)
        self.loops = Loops(self, self.script.generators, is_exact=resume == "exact")
        self.has_read_steps = False
        # The checkpoint that the script has resumed from and not gone beyond, without its models.
        self.resumed: SavedState | None = None
        self._resumed_steps = 0
        self._mark: _Mark | None = None
        # The mark from the end of the last outermost loop, if no step has followed.
        self._exit: _Mark | None = None
        # The pages of the pending row files that the pservers have already.
        self._loaded_pages = 0
        # Whether a step has ended, and neither a lookup nor a boundary has followed.
        self._is_after_step = False
        self._has_late_optimizer = False
        # Whether a resumed script without loops has begun its first step.
        self._has_rejoined = False
        for kept in self.script.optimizers:
            kept.register_step_pre_hook(self._note_other_step)
        self.first_state = self._save("running").pack()

    def resume(self, *, is_first: bool) -> None:
        """Takes up the checkpoint that the session has just joined, or has gone back to."""
        session, saved = self.session, self.script.unpack(self.session.state)
        self.resumed = None if session.is_new else dataclasses.replace(saved, models={})
        self._resumed_steps = session.steps
        self._is_after_step = self._has_late_optimizer = self._has_rejoined = False
        self._exit = None
        # A later optimizer has taken over this job, so this one's training is over.
        session.is_done |= saved.stage > self._stage
        if saved.stage != self._stage or (is_first and (session.is_new or self._resume == "never")):
            self.loops.reset(None, is_over=session.is_done)
            self._restore_weights({})
            return
        self.script.check_names(saved)
        self._restore_script(saved, needs_schedulers=False)
        place = None if session.is_done else saved.place
        self.loops.reset(place, is_over=session.is_done)
        self._restore_weights(saved.files, saved.loaded_pages)
        if place and saved.kind == "paused" and not place[0].loop:
            _native.info("the earlier run left its last loop with break, so that loop is over")

    def go_back_to_start(self) -> None:
        """Undoes what resuming has done to the generators and the groups."""
        assert self.resumed
        first = self.script.unpack(self.first_state)
        states = self.resumed.place[0].start if self.resumed.place else self.resumed.generators
        if "torch" in states and torch.get_rng_state().equal(states["torch"]):
            _generators.set_states(first.generators, {})
        self.script.restore_small_state(first.small, needs_schedulers=False)
        self._has_rejoined = True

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
            mark = self._mark
        if mark:
            self._add_what_followed_the_step(mark)
            mark.saved.next_batch, mark.saved.next_gradients = self._summarize_batch()
        if self._parameters.files():
            if not mark:
                raise UsageError(
                    "a restart could not repeat load_rows() here; call it right after a step, "
                    "or before a loop over remaining()"
                )
            self._load_files(mark.saved)
            mark.writes = ()
        if mark and session.native.needs_state():
            session.fill(mark.saved.pack, mark.writes)
        self._mark = self._exit = None

    def after_step(self) -> None:
        self._is_after_step = True
        self.mark_if_due()

    def mark_if_due(self, *, is_at_boundary: bool = False) -> None:
        """Marks the script's state if the next step makes a checkpoint, or may do so."""
        session, loops, self._mark = self.session, self.loops, None
        if loops.is_catching_up or session.is_done:
            return
        if self._parameters.files():
            if not loops.has_begun or (self._is_after_step and loops.levels[-1].steps):
                self._mark = _Mark(self._save("running"), (), is_at_boundary=False)
        elif session.native.needs_state():
            self._mark = _Mark(self._save("running"), self._parameters.writes(), is_at_boundary)

    def note_new_file(self) -> None:
        self._loaded_pages = 0
        self.mark_if_due()

    def note_lookup(self) -> None:
        """Notes a lookup for training. In a script without loops, it shows that a step has begun."""
        self._is_after_step = False
        self.script.note_lookup()
        if self.resumed:
            self._rejoin(self.resumed)
        if self._mark:
            self._add_what_followed_the_step(self._mark)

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

    @property
    def is_between_loops(self) -> bool:
        """Whether no loop is under way or was broken off, so that even an exception cuts none short."""
        place = self._exit and self._exit.saved.place
        return not self.loops.has_begun or bool(
            place and place[0].loop and len(self.loops.levels) == 1
        )

    def pause(self) -> tuple[State, Writes]:
        """The state and the writes for a checkpoint from which a later run can go on."""
        if self.loops.is_catching_up or self.session.is_done:
            return self.state("paused"), ()
        if self._exit:
            return self._exit.saved.pack, self._exit.writes
        self.load_files()
        return self.state("paused"), self._parameters.writes()

    def steps(self) -> int:
        return self.session.steps

    def at_epoch(self, earlier: Any) -> Any:
        if earlier:
            self.script.restore_small_state(SmallState(**earlier), needs_schedulers=False)
        return earlier or (vars(self.script.small_state()) if self.session.is_resumable else None)

    def at_exit(self, place: Place) -> None:
        session, self._exit = self.session, None
        if session.is_resumable and session.is_usable and not session.is_done:
            # The loop may be ending because the job has failed, which the script hears of anyway.
            with contextlib.suppress(Error):
                saved = dataclasses.replace(self._save("paused"), place=place)
                saved.files = self._parameters.files()
                self._exit = _Mark(saved, self._parameters.writes(), is_at_boundary=True)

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
        if len(self.loops.levels) == 1:
            self.script.restore_small_state(self.resumed.small, needs_schedulers=False)

    def at_target(self) -> None:
        saved = self.script.unpack(self.session.state)
        self.session.steps = self._resumed_steps
        self._restore_script(saved, needs_schedulers=True)
        self._restore_weights(saved.files, saved.loaded_pages)

    def _add_what_followed_the_step(self, mark: _Mark) -> None:
        if mark.is_at_boundary or mark.saved.next_small:
            return
        mark.saved.next_small = self.script.small_state()
        if not self.loops.has_begun:
            # In a loop, a restarted script runs the rest of the body again, and edits again.
            mark.writes = self._parameters.writes()

    def _rejoin(self, resumed: SavedState) -> None:
        """Restores what followed the checkpoint's step, now that the next step has begun."""
        if self._has_rejoined or self.loops.is_catching_up:
            return
        self._has_rejoined = True
        if resumed.next_small:
            self.script.restore_small_state(resumed.next_small, needs_schedulers=True)
        elif not resumed.place:
            # The script has made its schedulers since it resumed.
            only_rates = dataclasses.replace(resumed.small, kept=self.script.small_state().kept)
            self.script.restore_small_state(only_rates, needs_schedulers=False)
        if self._has_repeated_edits(resumed):
            self.session.steps = self._resumed_steps
            edited = [it for it in self._parameters.dense if it.is_edited()]
            self._restore_weights(resumed.files, resumed.loaded_pages, edited)

    def _has_repeated_edits(self, resumed: SavedState) -> bool:
        """Whether a script that seeks has made edits again which its checkpoint holds already."""
        is_seeking = not resumed.place and self._resumed_steps > 0 and self._seeks()
        return is_seeking and self._parameters.is_edited()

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
        self.script.restore_small_state(saved.small, needs_schedulers=needs_schedulers)
        _generators.set_states(saved.generators, self.script.generators)
        for parameter in self._parameters:
            parameter.tensor.grad = None
        self.script.restore_gradients(saved.gradients)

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
                    "optimizer.steps, call a library's fit() once for each of optimizer.epochs(n), "
                    "or give resume='never' to start the job over"
                )
            (digest, sketch), earlier = self._summarize_batch(), resumed.next_gradients
            if resumed.next_batch not in (None, digest) or (
                earlier is not None and not are_alike(sketch, earlier)
            ):
                raise UsageError(
                    f"step {self._resumed_steps} has other keys, random numbers or gradients than "
                    "before the restart; seed the script, shuffle a copy of the data in each epoch, "
                    "keep= all its state and its private generators, and put a prefetcher inside "
                    "remaining(), or give resume='any_batches' to go on like this"
                )
        if not self._has_rejoined and self._has_repeated_edits(resumed):
            raise UsageError(
                "the restarted script has changed weights which its checkpoint had restored; change "
                "them before making the optimizer, or loop over optimizer.remaining(batches)"
            )
        self._rejoin(resumed)
        self.resumed = None

    def _seeks(self) -> bool:
        """Whether the script has some way to know where the job has resumed."""
        return self.has_read_steps or self.script.may_hold_a_place

    def _summarize_batch(self) -> tuple[str, torch.Tensor]:
        """A digest of this step's keys and random numbers, and a sketch of its gradients."""
        digest, sketch = self._parameters.summarize_gradients()
        return digest + hashlib.sha256(torch.get_rng_state().numpy().tobytes()).hexdigest(), sketch

    def _note_other_step(self, *_: object) -> None:
        self._has_late_optimizer |= self._is_after_step and bool(self._parameters.tables)

    def _save(self, kind: Kind) -> SavedState:
        loops = self.loops
        place = loops.place() if loops.has_begun else None
        generators = _generators.get_states(self.script.generators)
        models, small = self.script.models(), self.script.small_state()
        return SavedState(
            kind, models, small, generators, place, self._stage, self.script.gradients()
        )
