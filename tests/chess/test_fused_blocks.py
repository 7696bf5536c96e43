import pytest
import torch
from engine.test_native import builds  # noqa: F401

from tiltyard.chess.models.squares import Geometry, SquareNetwork, SquaresConfig, run_blocks
from tiltyard.chess.training.fused_blocks import can_fuse, run_fused
from tiltyard.engine.kernels.native import calls
from tiltyard.models.hardware import choose_hardware


@pytest.mark.parametrize(("builds", "heads", "mlp"), [("native", 1, 64), ("widest", 2, 48)], indirect=["builds"])
def test_the_kernel_gives_torchs_states_and_gradients(builds, heads, mlp, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tiltyard.chess.training.fused_blocks.library", calls.library)
    torch.manual_seed(0)
    network = SquareNetwork(SquaresConfig(n_embd=64, n_layer=2, n_head=heads, n_inner=mlp))
    assert can_fuse(network, choose_hardware(cpu=True, precision="fp32"))
    torch.nn.init.normal_(network.blocks[1].attention.leanings, std=0.2)
    hidden, opacity, weights = torch.randn(3, 64, 64, requires_grad=True), torch.rand(3, 64), torch.randn(3, 64, 64)

    def results(run):
        out = run(network.blocks, hidden, opacity, Geometry(hidden.device))
        return out, *torch.autograd.grad((out * weights).sum(), [hidden, *network.blocks.parameters()])

    torch.testing.assert_close(results(run_fused), results(run_blocks), rtol=1e-3, atol=1e-3)
