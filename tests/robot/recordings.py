"""Tiny LeRobot data sets, laid out as LeRobot 0.3 (v2.1) and 0.4 (v3.0) write them."""

import io
import json

import av
import numpy as np
import pandas as pd
from PIL import Image

FPS, CAMERA, SENTENCES = 10, "observation.images.top", ["wave", "point"]


def episodes(count=3, length=12, seed=0):
    """Joints that swing, with an action one step ahead of the state. The last joint never moves."""
    draw, found = np.random.default_rng(seed), []
    for number in range(count):
        swing = np.sin(np.arange(length + number + 1)[:, None] * 0.6 + draw.uniform(0, 6, 3)) * [1, 2, 0]
        found.append((swing[:-1].astype(np.float32), swing[1:].astype(np.float32)))
    return found


def shade(episode, frame):
    return 30 + 70 * episode + 4 * frame


def _picture(value):
    return np.full((48, 64, 3), value, np.uint8)


def _png(value):
    Image.fromarray(_picture(value)).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def _film(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", FPS, {"g": "5", "crf": "5"}, width=64, height=48)
        for value in values:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(_picture(value))))
        video.mux(stream.encode())


def _table(path, frame):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_parquet(path, row_group_size=10)


def write(folder, made, v3=False, camera=None):
    """`camera` is "video" or "image"."""
    joints = {"dtype": "float32", "shape": [3], "names": ["a.pos", "b.pos", "c.pos"]}
    features = {"observation.state": joints, "action": joints}
    features |= {CAMERA: {"dtype": camera, "shape": [48, 64, 3]}} if camera else {}
    info = {"codebase_version": "v3.0" if v3 else "v2.1", "fps": FPS, "chunks_size": 2, "features": features}
    tables, listed, shades = [], [], []
    for number, (states, actions) in enumerate(made):
        frames = np.arange(len(states))
        columns = {"observation.state": list(states), "action": list(actions), "timestamp": np.float32(frames / FPS)}
        columns |= {CAMERA: [_png(shade(number, at)) for at in frames]} if camera == "image" else {}
        tables.append(
            pd.DataFrame(columns | {"frame_index": frames, "episode_index": number, "task_index": number % 2})
        )
        listed.append({"episode_index": number, "tasks": [SENTENCES[number % 2]], "length": len(frames)})
        shades.append(shade(number, frames))
    (folder / "meta").mkdir(parents=True)
    if v3:
        name = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        info |= {"data_path": f"data/{name}.parquet", "video_path": f"videos/{{video_key}}/{name}.mp4"}
        starts = np.cumsum([0, *map(len, tables)])[:-1]
        places = {f"{part}/{what}_index": 0 for part in ("data", f"videos/{CAMERA}") for what in ("chunk", "file")}
        meta = pd.DataFrame(listed).assign(**places, **{f"videos/{CAMERA}/from_timestamp": starts / FPS})
        _table(folder / "meta/episodes/chunk-000/file-000.parquet", meta)
        _table(folder / "meta/tasks.parquet", pd.DataFrame({"task_index": [0, 1]}, index=SENTENCES))
        _table(folder / "data/chunk-000/file-000.parquet", pd.concat(tables, ignore_index=True))
        if camera == "video":
            _film(folder / f"videos/{CAMERA}/chunk-000/file-000.mp4", np.concatenate(shades))
    else:
        chunk, name = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
        info |= {"data_path": f"data/{chunk}/{name}.parquet", "video_path": f"videos/{chunk}/{{video_key}}/{name}.mp4"}
        tasks = [{"task_index": at, "task": said} for at, said in enumerate(SENTENCES)]
        for file, rows in (("episodes", listed), ("tasks", tasks)):
            (folder / f"meta/{file}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        for number, table in enumerate(tables):
            fields = {"episode_chunk": number // 2, "episode_index": number, "video_key": CAMERA}
            _table(folder / info["data_path"].format(**fields), table)
            if camera == "video":
                _film(folder / info["video_path"].format(**fields), shades[number])
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder
