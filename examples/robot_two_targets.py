"""Write a store of your own, train a policy on it, and call that policy as a robot's code would.

    python examples/robot_two_targets.py [FOLDER]

A camera looks down on a red tile and a blue one. The sentence names one. The left arm must go to that tile and the
right arm to the other, each turning by an angle that follows from where its tile lies. So the answers are known.
"""

import json
import sys
from pathlib import Path

import numpy as np
import zarr
from scipy.spatial.transform import Rotation

from tiltyard import robot

SIZE, HEIGHT, FOCAL, TILE = 48, 0.6, 56.0, 0.05
COLOURS = {"red": (220, 40, 40), "blue": (40, 60, 220)}
SENTENCES = {name: [f"left hand to the {name} tile", f"touch {name} with the left arm"] for name in COLOURS}
INTRINSICS = np.array([[[FOCAL, 0, SIZE / 2], [0, FOCAL, SIZE / 2], [0, 0, 1]]], np.float32)
EXTRINSICS = np.array([[[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, -1, HEIGHT], [0, 0, 0, 1]]], np.float32)


def scene(draw, named):
    """One row of a store, whose action is the right answer when the sentence names tile number `named`."""
    while np.linalg.norm(np.subtract(*(tiles := draw.uniform(-0.18, 0.18, (2, 2))))) < 2 * TILE:
        pass
    rgb, depth = np.full((1, 3, SIZE, SIZE), 150, np.uint8), np.full((1, SIZE, SIZE), HEIGHT, np.float32)
    row, column = (np.indices((SIZE, SIZE)) - SIZE / 2) / FOCAL * (HEIGHT - 0.02)
    for (x, y), colour in zip(tiles, COLOURS.values(), strict=True):
        inside = np.maximum(abs(column - x), abs(-row - y)) < TILE / 2
        rgb[0][:, inside], depth[0][inside] = np.array(colour)[:, None], HEIGHT - 0.02
    goals = tiles[[named, 1 - named]]
    turns = Rotation.from_euler("xz", np.column_stack([3 * goals[:, 1], 6 * goals[:, 0]])).as_quat()
    hands = [[side + draw.normal(0, 0.02), draw.normal(0, 0.02), 0.2, 0, 0, 0, 1, 1] for side in (-0.1, 0.1)]
    return {
        "rgb": rgb,
        "depth": depth,
        "intrinsics": INTRINSICS,
        "extrinsics": EXTRINSICS,
        "proprioception": np.array([hands], np.float32),
        "action": np.column_stack([goals, [0.02, 0.02], turns, [0, 1]])[None].astype(np.float32),
        "task_id": np.array(named, np.uint8),
    }


def write_store(path, rows, seed):
    draw = np.random.default_rng(seed)
    scenes = [scene(draw, row % 2) for row in range(rows)]
    group = zarr.open_group(path, mode="w", attributes={"tasks": list(COLOURS), "rotation_format": "quat_xyzw"})
    for name in scenes[0]:
        values = np.stack([one[name] for one in scenes])
        group.create_array(name, data=values, chunks=(4 if name in ("rgb", "depth") else rows, *values.shape[1:]))
    (path.parent / "instructions.json").write_text(json.dumps(SENTENCES))


def train(folder, steps=1500, rows=2000):
    write_store(folder / "train.zarr", rows, seed=0)
    small = {"embedding_dim": 48, "num_attn_heads": 4, "num_vis_instr_attn_layers": 1, "num_proprio_attn_layers": 1}
    small |= {"num_shared_attn_layers": 1, "num_branch_attn_layers": 0, "fps_subsampling_factor": 9, "dropout": 0}
    fast = {"lr": 3e-3, "lr_scheduler": "cosine", "warmup": 30, "batch_size": 32, "augment": False, "num_workers": 0}
    return robot.train(
        train_data_dir=folder / "train.zarr",
        out=folder / "policy",
        backbone="scratch",
        text_encoder="scratch",
        bimanual=True,
        denoise_timesteps=3,
        train_iters=steps,
        **small | fast,
    ).out


def try_out(policy, scenes=100):
    """Each new scene is shown twice, once with each sentence. Returns metres, degrees and whether it was obeyed."""
    metres, degrees, obeyed = [], [], []
    for number in range(scenes):
        for named, sentences in enumerate(SENTENCES.values()):
            row = scene(np.random.default_rng([1, number]), named)
            truth, _ = row.pop("action")[0], row.pop("task_id")
            [poses] = policy.act(robot.Observation(instruction=sentences[number % 2], **row), seed=number)
            right, wrong = (np.linalg.norm(poses[:, :3] - goals[:, :3], axis=1) for goals in (truth, truth[::-1]))
            turns = Rotation.from_quat(poses[:, 3:7]) * Rotation.from_quat(truth[:, 3:7]).inv()
            metres.append(right.mean())
            degrees.append(np.degrees(turns.magnitude()).mean())
            obeyed.append((right < wrong).all() and (poses[:, 7].round() == truth[:, 7]).all())
    return np.array(metres), np.array(degrees), np.array(obeyed)


if __name__ == "__main__":
    metres, degrees, obeyed = try_out(robot.Policy.load(train(Path(sys.argv[1] if sys.argv[1:] else "runs/tiles"))))
    print(f"Both arms went to their own tiles, with the right grip, in {obeyed.sum()} of {len(obeyed)} trials.")
    print(f"The mean error was {metres.mean() * 1000:.1f} mm and {degrees.mean():.1f} degrees.")
