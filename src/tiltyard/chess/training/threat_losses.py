"""Two heads that teach the squares model about threats. They exist only in training.

One names the kinds of piece that attack each square. The other names the opponent's best reply to a move.

Shapes: N positions, K moves that the teacher valued, D the model's width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Six kinds of piece on each side.
_ATTACKER_KINDS = 12
_REPLY_WIDTH = 16


class ThreatLoss(nn.Module):
    """The two heads. They read the states of the squares, (N, 64, D)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attackers = nn.Linear(width, _ATTACKER_KINDS)
        self.move = nn.Linear(2 * width, width)
        # A reply has two ends, and each has a query and a key.
        self.queries = nn.Linear(width, 2 * _REPLY_WIDTH, bias=False)
        self.keys = nn.Linear(width, 2 * _REPLY_WIDTH, bias=False)
        nn.init.constant_(self.attackers.bias, -2)

    def attack_loss(self, states: Tensor, attackers: Tensor) -> Tensor:
        """Return the summed loss, given (N, 64, 12): whether each kind of piece attacks each square."""
        return F.binary_cross_entropy_with_logits(self.attackers(states), attackers.float(), reduction="sum")

    def reply_loss(self, states: Tensor, moves: Tensor, replies: Tensor) -> Tensor:
        """Return the sum over positions of the mean loss of their replies.

        `moves` and `replies` are (N, K), each as origin * 64 + target. A reply of -1 is unknown.
        """
        ends = _ends(moves.clamp_min(0)).flatten(1)
        move_states = states.gather(1, ends[..., None].expand(-1, -1, states.shape[-1])).view(*moves.shape, -1)
        queries = self.queries(self.move(move_states).relu()).unflatten(-1, (2, _REPLY_WIDTH))
        keys = self.keys(states).unflatten(-1, (2, _REPLY_WIDTH))
        log_probs = torch.einsum("nkew,nsew->nkes", queries, keys).log_softmax(-1)
        losses = -log_probs.gather(-1, _ends(replies.clamp_min(0))[..., None]).sum((2, 3))
        is_known = replies >= 0
        return ((losses * is_known).sum(1) / is_known.sum(1).clamp_min(1)).sum()


def _ends(pairs: Tensor) -> Tensor:
    """Return (..., 2): the origin and the target of each pair."""
    return torch.stack([pairs // 64, pairs % 64], dim=-1)
