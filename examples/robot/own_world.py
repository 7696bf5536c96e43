"""A Gymnasium environment of your own, as small as one can be: touch a red tile, seen from above.

tiltyard robot collect --tasks examples/robot/own_world.py:Tile --out data/tile
"""

import gymnasium
import numpy as np

HEIGHT, HALF_VIEW, HALF_TILE, SPEED = 1.0, 0.3, 0.03, 0.01  # Metres.


class Tile(gymnasium.Env):
    sentences = ("touch the red tile",)
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1, 8))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tile = np.array([*self.np_random.uniform(-0.2, 0.2, 2), 0])
        self.pose = np.array([[0, 0, 0.2, 0, 0, 0, 1, 1]], np.float32)
        return self.pose, {}

    def step(self, action):
        self.pose = action.astype(np.float32)
        success = np.linalg.norm(self.pose[0, :3] - self.tile) < HALF_TILE
        return self.pose, float(success), success, False, {"success": success}

    def views(self, size):
        along = ((np.arange(size) + 0.5) / size * 2 - 1) * HALF_VIEW
        on_tile = (abs(along - self.tile[0]) < HALF_TILE) & (abs(-along[:, None] - self.tile[1]) < HALF_TILE)
        focal, centre = size / 2 * HEIGHT / HALF_VIEW, (size - 1) / 2
        return {
            "rgb": np.where(on_tile, np.reshape([255, 0, 0], (1, 3, 1, 1)), 128).astype(np.uint8),
            "depth": np.full((1, size, size), HEIGHT, np.float32),
            "intrinsics": [[[focal, 0, centre], [0, focal, centre], [0, 0, 1]]],
            "extrinsics": [[[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, -1, HEIGHT], [0, 0, 0, 1]]],
        }

    def plan(self, steps):
        """The expert's next actions: a straight line to the tile."""
        way, poses = self.tile - self.pose[0, :3], np.tile(self.pose, (steps, 1, 1))
        poses[:, 0, :3] += way * np.minimum(1, SPEED * np.arange(1, steps + 1) / np.linalg.norm(way))[:, None]
        return poses
