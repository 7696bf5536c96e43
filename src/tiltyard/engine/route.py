"""The fast paths that one model may take. `probe.py` chooses them as the model loads, and `model.py` follows them."""

from dataclasses import dataclass, field
from typing import Literal

from tiltyard.engine.gpu.compiling import Compiler
from tiltyard.engine.gpu.sharding import Lockstep
from tiltyard.engine.kernels.linears import Linears
from tiltyard.engine.kernels.packed import Arithmetic
from tiltyard.engine.projectors import Int8Projector
from tiltyard.engine.sampling.cuda_graphs import GraphRecorder
from tiltyard.engine.windows import Windows


@dataclass(frozen=True)
class Route:
    """How a model is computed. The defaults take no fast path, and are right for every model."""

    path: Literal["lean", "tree", "plain"] = "plain"
    """lean: our own decoder on a tree. tree: the stock model with tree attention. plain: that model, row by row."""
    linear_head: bool = False
    """Whether the logits are the hidden states times one matrix, with no bias, scale or cap."""
    tree_limit: int = 0
    """Rows longer than this take the plain path."""
    windows: Windows = field(default_factory=dict)
    """The layers that attend through a sliding window."""
    linears: Linears | None = None
    """Set when the products of training and scoring are rounded by the C kernels, while all else stays in fp32."""
    int8: Int8Projector | None = None
    """Set when --int8 trains on a processor with VNNI. It takes the frozen layers over from `linears`."""
    sampling: Arithmetic = "fp32"
    """What the C kernels round the sampler's products to."""
    lockstep: Lockstep | None = None
    """Set when FSDP has split the model among ranks."""
    fast_linears: bool = False
    """Whether the stock model's linear layers use the lean decoder's matrix products."""
    allows_padding: bool = False
    """Whether the plain path may sample prompts of unequal lengths together."""
    compiler: Compiler | None = None
    """Set when training is compiled, on a GPU."""
    recorder: GraphRecorder | None = None
    """Set when sampling steps are recorded as CUDA graphs."""
