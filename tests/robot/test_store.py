import json

import numpy as np
import pytest
import torch
from robot import stores

from tiltyard.core.errors import TiltyardError
from tiltyard.robot.data.instructions import Instructions
from tiltyard.robot.data.store import ZarrStore
from tiltyard.robot.settings import ModelSettings


def opened(path, dataset=None, cache_bytes=0, **changes):
    return ZarrStore(
        path, Instructions(path.parent / "instructions.json"), ModelSettings(**changes), dataset, cache_bytes
    )


@pytest.mark.parametrize(
    ("dataset", "views", "arms", "steps", "cameras", "tasks"),
    [
        (None, 4, 1, 1, [0, 1, 2, 3], ["place_cups", "close_jar"]),
        ("PeractTwoCam", 4, 1, 1, [2, 3], ["place_cups", "close_jar"]),
        ("Peract2_3dfront_3dwrist", 3, 2, 1, [0, 1, 2], ["bimanual_push_box", "bimanual_lift_ball"]),
        ("Peract2_3dfront", 3, 2, 1, [0], ["bimanual_push_box", "bimanual_lift_ball"]),
        ("HiveformerRLBench", 2, 1, 50, [0, 1], ["zip", "add"]),
    ],
)
def test_named_data_sets_give_their_cameras_and_sentences(tmp_path, dataset, views, arms, steps, cameras, tasks):
    rows = stores.arrays(3, views, steps, arms)
    rows["variation"][2] = 7
    if views == 4:
        rows["pcd"] = stores.cloud(rows).astype(np.float16)
        rows = {name: array for name, array in rows.items() if name not in ("depth", "intrinsics", "extrinsics")}
    sentences = {task: {"0": [task], "7": [f"{task} again"]} for task in tasks}
    path = stores.write(tmp_path / "train.zarr", rows, sentences, bare=True)
    store = opened(path, dataset, cache_bytes=1e6, bimanual=arms == 2, keypose_only=False)
    for _ in ("from disk", "from memory"):
        found = store.read([2, 0])
        for name in rows.keys() & {"rgb", "pcd", "depth", "intrinsics", "extrinsics"}:
            assert np.array_equal(found[name], rows[name][[2, 0]][:, cameras])
        assert found["action"].numpy() == pytest.approx(rows["action"][[2, 0]], abs=1e-6)
    assert store.sentences == [[tasks[0]], [tasks[1]], [f"{tasks[0]} again"]]


def test_attributes_describe_a_store_of_ones_own(tmp_path):
    rows = stores.arrays(2, views=2)
    spelt = {name: rows[name][..., [0, 1, 2, 6, 3, 4, 5, 7]] for name in ("action", "proprioception")}
    path = stores.write(tmp_path / "a.zarr", rows | spelt, rotation_format="quat_wxyz", camera_indices=[1], note="mine")
    found = opened(path).read([1])
    assert found["action"].numpy() == pytest.approx(rows["action"][1:, -1:], abs=1e-6)
    assert np.array_equal(found["rgb"], rows["rgb"][1:, 1:])


def test_padding_past_an_episodes_end_is_never_read(tmp_path):
    rows = stores.arrays(2) | {"valid": np.array([[1, 1, 1], [1, 1, 0]], bool)}
    rows["action"][1, 2] = 0
    path = stores.write(tmp_path / "a.zarr", rows)
    assert opened(path).in_memory["action"][1, 0].numpy() == pytest.approx(rows["action"][1, 1], abs=1e-6)
    whole = opened(path, keypose_only=False).in_memory
    assert torch.equal(whole["action"][1, 2], whole["action"][1, 1]) and np.array_equal(whole["valid"], rows["valid"])


def changed(array, at, value):
    array[at] = value
    return array


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("depth", None, "no array 'depth'"),
        ("rgb", lambda rgb: rgb.transpose(0, 1, 3, 4, 2), r"rgb holds uint8 of shape \(4, 1, 32, 32, 3\)"),
        ("rgb", lambda rgb: rgb / 255, "rgb must hold rows of uint8"),
        ("depth", lambda depth: depth[:3], r"depth holds float16 of shape \(3,"),
        ("depth", lambda depth: (depth * 1000).astype(np.uint16), "depth holds uint16. Convert it to metres"),
        ("action", lambda poses: changed(poses, (2, 1, 0, slice(3, 7)), 0.4), "action, row 2: the quaternion"),
        ("action", lambda poses: poses.repeat(2, 2), "action has an arm count of 2"),
        ("proprioception", lambda poses: changed(poses, (3, 0, 0, 0), np.nan), "proprioception, row 3: .* not finite"),
        ("intrinsics", lambda pinhole: changed(pinhole, slice(1, 3), 0), r"intrinsics, row 1 \(and 1 more\)"),
        ("task_id", lambda ids: changed(ids, 1, 9), "task_id, row 1: there are only 2 tasks"),
        ("variation", lambda numbers: numbers + 3, "no sentences for variation 3 of 'lift'"),
        ("valid", lambda _: changed(np.ones((4, 3), bool), (1, 1), False), "valid, row 1"),
    ],
)
def test_a_fault_is_named_by_array_and_row(tmp_path, name, change, message):
    rows = stores.arrays(4)
    array = rows.pop(name, None)
    with pytest.raises(TiltyardError, match=message):
        opened(stores.write(tmp_path / "a.zarr", rows | ({name: change(array)} if change else {})))


@pytest.mark.parametrize("harm", [lambda file: file.write_bytes(file.read_bytes()[:9]), lambda file: file.unlink()])
def test_a_damaged_or_missing_image_is_named(tmp_path, harm):
    path = stores.write(tmp_path / "a.zarr", stores.arrays(4))
    harm(path / "rgb" / "2.0.0.0.0")
    with pytest.raises(TiltyardError, match="rgb, row 2"):
        opened(path).read([0, 2, 3])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
def test_instructions_as_people_save_them(tmp_path, encoding):
    said = {" Open Drawer": {"0": ["pull the café\u2019s drawer", "007"], " 01": "NA"}, "push": ["push\n it"]}
    path = tmp_path / "said.json"
    path.write_bytes(json.dumps(said, ensure_ascii=False, indent=2).replace("\n", "\r\n").encode(encoding))
    file = Instructions(path)
    assert file.sentences("open_drawer", 0) == ["pull the café\u2019s drawer", "007"]
    assert file.sentences("open_drawer", 1) == ["NA"] and file.sentences("push", 5) == ["push it"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: this is not JSON"),
        ('{"a": ["x"],\n"b": [x]}', "line 2"),
        ('["a"]', "names no tasks"),
        ('{"a": ["x"], "A": ["y"]}', "'A' twice"),
        ('{"a": {"0": ["x", null]}}', "sentence 2 of variation 0 of 'a'"),
        ('{"a": []}', "empty"),
        ('{"a": {"first": ["x"]}}', "not a whole number"),
        pytest.param("[" * 100_000, "cannot be read", id="deep"),
    ],
)
def test_broken_instructions_name_the_cause(tmp_path, text, message):
    (tmp_path / "said.json").write_text(text)
    with pytest.raises(TiltyardError, match=message):
        Instructions(tmp_path / "said.json")


@pytest.mark.parametrize(("said", "dataset"), [({"bare": True}, None), ({"rotation_format": "quat_wxyz"}, "Peract")])
def test_a_store_with_w_first_is_read_so(tmp_path, said, dataset):
    rows, sentences = stores.arrays(), {"place_cups": "a", "close_jar": "b"}
    turned = {name: rows[name][..., [0, 1, 2, 6, 3, 4, 5, 7]] for name in ("action", "proprioception")}
    plain = opened(stores.write(tmp_path / "a/train.zarr", rows, sentences))
    path = stores.write(tmp_path / "b/train.zarr", rows | turned, sentences, **said)
    assert torch.equal(
        opened(path, dataset, rotation_format="quat_wxyz").in_memory["action"], plain.in_memory["action"]
    )
