"""Tiny stores, written byte by byte in zarr 2's layout, and tiny networks."""

import json

import numpy as np
import torch
from numcodecs import Blosc
from scipy.spatial.transform import Rotation

from tiltyard import robot
from tiltyard.robot.policy.encoders import load_encoders
from tiltyard.robot.policy.network import Layout, PoseNetwork
from tiltyard.robot.settings import ModelSettings

SMALL = {
    "backbone": "scratch",
    "text_encoder": "scratch",
    "embedding_dim": 24,
    "num_attn_heads": 2,
    "num_vis_instr_attn_layers": 1,
    "num_proprio_attn_layers": 1,
    "num_shared_attn_layers": 1,
    "num_branch_attn_layers": 1,
    "denoise_timesteps": 2,
}
SENTENCES = {"lift": {"0": ["lift it", "pick the small thing up off the table"]}, "push": {"0": ["push it away"]}}


def poses(draw, *shape):
    turns = Rotation.random(int(np.prod(shape)), draw).as_quat().reshape(*shape, 4)
    parts = [draw.uniform(-0.3, 0.3, (*shape, 3)), turns, draw.integers(2, size=(*shape, 1))]
    return np.concatenate(parts, -1).astype(np.float32)


def arrays(rows=10, views=1, steps=3, arms=1, size=32, seed=0):
    draw = np.random.default_rng(seed)
    extrinsics = np.tile(np.eye(4), (rows, views, 1, 1))
    extrinsics[..., :3, :3] = Rotation.random(rows * views, draw).as_matrix().reshape(rows, views, 3, 3)
    extrinsics[..., :3, 3] = draw.uniform(-0.1, 0.1, (rows, views, 3))
    pinhole = [[size * 1.5, 0, size / 2], [0, size * 1.25, size / 2], [0, 0, 1]]
    return {
        "rgb": draw.integers(256, size=(rows, views, 3, size, size), dtype=np.uint8),
        "depth": draw.uniform(0.2, 0.4, (rows, views, size, size)).astype(np.float16),
        "intrinsics": np.tile(np.array(pinhole, np.float16), (rows, views, 1, 1)),
        "extrinsics": extrinsics.astype(np.float16),
        "proprioception": poses(draw, rows, 3, arms),
        "action": poses(draw, rows, steps, arms),
        "task_id": (np.arange(rows) % 2).astype(np.uint8),
        "variation": np.zeros(rows, np.uint8),
    }


def cloud(rows):
    """World points (N, V, 3, H, W), in float64."""
    depth = rows["depth"].astype(np.float64)
    down, across = np.indices(depth.shape[-2:])
    seen = np.stack([across * depth, down * depth, depth], 2)
    extrinsics = rows["extrinsics"].astype(np.float64)
    back = extrinsics[..., :3, :3] @ np.linalg.inv(rows["intrinsics"].astype(np.float64))
    return np.einsum("nvij,nvjhw->nvihw", back, seen) + extrinsics[..., :3, 3, None, None]


def write(path, rows, sentences=SENTENCES, **attributes):
    """With `bare=True` there are no attributes, as in the named data sets."""
    path.mkdir(parents=True)
    (path / ".zgroup").write_text('{"zarr_format": 2}')
    if not attributes.pop("bare", False):
        (path / ".zattrs").write_text(json.dumps({"tasks": list(sentences)} | attributes))
    codec = Blosc("lz4", 1, Blosc.SHUFFLE)
    for name, array in rows.items():
        (path / name).mkdir()
        header = {"zarr_format": 2, "shape": array.shape, "chunks": (1, *array.shape[1:]), "dtype": array.dtype.str}
        header |= {"compressor": codec.get_config(), "fill_value": 0, "order": "C", "filters": None}
        (path / name / ".zarray").write_text(json.dumps(header))
        for row in range(len(array)):
            chunk = codec.encode(np.ascontiguousarray(array[row : row + 1]))
            (path / name / (str(row) + ".0" * (array.ndim - 1))).write_bytes(chunk)
    (path.parent / "instructions.json").write_text(json.dumps(sentences))
    return path


def options(store, out, **changes):
    quick = {"train_iters": 2, "batch_size": 4, "num_workers": 0, "lr": 1e-3, "cpu": True}
    return SMALL | quick | {"train_data_dir": store, "out": out} | changes


def train(store, out, **changes):
    return robot.train(**options(store, out, **changes))


def network(steps=3, views=1, encoders=None, **changes):
    """Random weights, with none left at zero, so that every path has an effect."""
    torch.manual_seed(0)
    made = PoseNetwork(
        ModelSettings(**SMALL | changes), Layout(cameras=views, steps=steps), encoders or load_encoders(None, None)
    )
    for part in made.head.parameters():
        part.data += torch.randn_like(part) * 0.05
    corners = torch.tensor([[-0.3] * 3, [0.3] * 3])
    made.fit_scales({"action": corners, "rel_action": corners}, 0)
    return made.eval()


def tensors(rows):
    return {name: torch.from_numpy(array) for name, array in rows.items()}


def observation(rows, at=0, instruction="lift it"):
    names = rows.keys() & {"rgb", "depth", "intrinsics", "extrinsics", "pcd", "proprioception"}
    return robot.Observation(instruction=instruction, **{name: rows[name][at] for name in names})
