"""Tables, their initial values and their optimizers. `src/table.rs` reads these fields."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True)
class Schedule:
    """A factor on a learning rate at the job's step `t`, from 1. The pservers apply it.

    | `kind`             | Fields            | Factor                                            |
    |--------------------|-------------------|---------------------------------------------------|
    | `constant`         |                   | 1                                                 |
    | `steps`            | `at`              | Of each `(step, factor)`, from that step on       |
    | `exponential`      | `factor`, `steps` | `factor ** ((t - 1) / steps)`                     |
    | `inverse_sqrt`     | `steps`           | 1 until `steps`, and then `sqrt(steps / t)`       |
    | `linear`, `cosine` | `steps`, `floor`  | From 1 at the warm-up's end to `floor` at `steps` |

    Any kind is also multiplied by `t / warmup` until that reaches 1.
    """

    kind: Literal["constant", "steps", "exponential", "inverse_sqrt", "linear", "cosine"] = (
        "constant"
    )
    _: KW_ONLY
    warmup: int = 0
    steps: int = 0
    factor: float = 0.0
    floor: float = 0.0
    at: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True)
class _OptimizerBase:
    """The fields of every optimizer that the pservers run."""

    lr: float
    _: KW_ONLY
    schedule: Schedule = Schedule()
    clip_value: float | None = None
    """Each value of the ranks' mean gradient is limited to this magnitude."""
    weight_decay: float = 0.0
    """`g += weight_decay * w`, after clipping. Only the rows in a step decay."""


@dataclass(frozen=True, kw_only=True)
class SGD(_OptimizerBase):
    """As `torch.optim.SGD`. With momentum, only the rows in a step move."""

    momentum: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Adagrad(_OptimizerBase):
    """As `torch.optim.Adagrad`."""

    eps: float = 1e-10
    initial_accumulator_value: float = 0.0


@dataclass(frozen=True, kw_only=True)
class RowWiseAdagrad(_OptimizerBase):
    """As `torchrec.optim.RowWiseAdagrad`: one accumulator for each row, of its mean squared gradient.

    A dense table has no rows, so there it is `Adagrad`.
    """

    eps: float = 1e-10
    initial_accumulator_value: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Adam(_OptimizerBase):
    """As `torch.optim.SparseAdam`, which differs from `Adam` by adding `eps` before correcting."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


@dataclass(frozen=True, kw_only=True)
class FTRL(_OptimizerBase):
    """FTRL-Proximal (McMahan et al. 2013). `l1` holds a weight at 0 until gradients outweigh it."""

    beta: float = 0.01
    l1: float = 0.0
    l2: float = 0.0


@dataclass(frozen=True)
class Normal:
    """Initial values from a normal distribution around zero."""

    std: float


@dataclass(frozen=True)
class Uniform:
    """Initial values from a uniform distribution from `-bound` to `bound`."""

    bound: float


OptimizerSpec: TypeAlias = SGD | Adagrad | RowWiseAdagrad | Adam | FTRL
Init: TypeAlias = float | Normal | Uniform


@dataclass(frozen=True)
class Sparse:
    """Rows of `width` float32 values under 64-bit keys. A row takes memory from its first push.

    Until then a row has the values of `init`, which depend on the seed, the table's name and the key.
    """

    width: int
    optimizer: OptimizerSpec
    _: KW_ONLY
    init: Init = 0.0
    admit_after: int = 1
    """A key gets its row in the Nth step that pushes it. If N > 1, it reads as zeros until then."""
    evict_after: int | None = None
    """A row is dropped once this many consecutive steps have not pushed it."""


@dataclass(frozen=True)
class Dense:
    """A float32 array that is pulled and pushed whole, and split evenly over the shards."""

    shape: tuple[int, ...]
    optimizer: OptimizerSpec
    _: KW_ONLY
    init: Init = 0.0

    @property
    def _size(self) -> int:
        return math.prod(self.shape)


Table: TypeAlias = Sparse | Dense
