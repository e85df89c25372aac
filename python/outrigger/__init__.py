"""Tables of weights on parameter servers, in which a crash does not change the result.

`Client` pulls and pushes NumPy arrays. `outrigger.torch` has embeddings and an optimizer for
PyTorch, which nothing else here needs.
"""

from outrigger import _native
from outrigger._client import Client, PendingPull
from outrigger._errors import Error, FatalError, Restart, TransientError, UsageError
from outrigger._options import Options
from outrigger._session import Stats
from outrigger._tables import (
    FTRL,
    SGD,
    Adagrad,
    Adam,
    Dense,
    Normal,
    RowWiseAdagrad,
    Schedule,
    Sparse,
    Uniform,
)

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "Client",
    "Dense",
    "Error",
    "FatalError",
    "Normal",
    "Options",
    "PendingPull",
    "Restart",
    "RowWiseAdagrad",
    "Schedule",
    "Sparse",
    "Stats",
    "TransientError",
    "Uniform",
    "UsageError",
]
__version__: str = _native.VERSION
