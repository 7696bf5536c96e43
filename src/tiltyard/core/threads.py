"""How this process's threads share the processor with other programs."""

import os

# A thread that waits for another spins this many times before it sleeps.
# GNU OpenMP's own 300,000 can outlast a time slice, while the thread that it waits for has no core to run on.
_SPINS = 3000


def limit_spinning() -> None:
    """Make OpenMP's waiting threads sleep soon, unless the user has chosen. It works only before torch is imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))


def keep_to_cpu_limit() -> None:
    """Use no more threads than a container's CPU limit allows, unless the user has chosen. torch counts the host's."""
    import joblib
    import torch

    allowed = joblib.cpu_count()
    if "OMP_NUM_THREADS" not in os.environ and allowed < torch.get_num_threads():
        torch.set_num_threads(allowed)
