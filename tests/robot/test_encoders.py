"""Pretrained encoders, as tiny random models of the real architectures."""

import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers
from robot import stores

from tiltyard import robot
from tiltyard.core.errors import TiltyardError
from tiltyard.robot.policy.encoders import ImageEncoder, load_encoders, locate_encoders
from tiltyard.robot.settings import ModelSettings

TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    words = TOWER | {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    configs = {
        "clip": transformers.CLIPConfig(text_config=words, vision_config=TOWER | {"image_size": 16, "patch_size": 8}),
        "resnet": transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4),
        "dinov2": transformers.Dinov2Config(**TOWER, patch_size=14, image_size=28),
        "bert": transformers.BertConfig(**words),
    }
    torch.manual_seed(0)
    for name, config in configs.items():
        transformers.AutoModel.from_config(config).save_pretrained(root / name)
        tiny.make_tokenizer().save_pretrained(root / name)
    return root


def test_clip_is_the_two_towers_of_the_whole_model(folders, monkeypatch):
    monkeypatch.setattr("tiltyard.robot.policy.encoders._CLIP", str(folders / "clip"))
    encoders = load_encoders(*locate_encoders(ModelSettings(backbone="clip")))
    whole, images = transformers.CLIPModel.from_pretrained(folders / "clip"), torch.rand(2, 3, 16, 16)
    mean, std = (torch.tensor(values)[:, None, None] for values in encoders.image.scaling.values())
    patches = whole.vision_model((images - mean) / std).last_hidden_state[:, 1:]
    assert torch.allclose(encoders.image(images)[0].flatten(2).mT, patches, atol=1e-5)
    ids = encoders.text.tokenize("open the drawer")[None]
    assert torch.allclose(encoders.text(ids, ids >= 0), whole.text_model(ids).last_hidden_state, atol=1e-5)


@pytest.mark.parametrize(("image", "text"), [("clip", None), ("resnet", "bert"), ("dinov2", "bert")])
def test_frozen_encoders_stay_put_and_travel_with_the_policy(folders, store, tmp_path, image, text):
    sources = shutil.copytree(folders, tmp_path / "sources")
    names = {"backbone": str(sources / image), "text_encoder": text and str(sources / text)}
    result = stores.train(store, tmp_path / "run", use_ema=True, eval_data_dir=store, **names)
    before, after = load_encoders(*locate_encoders(ModelSettings(**names))), tiny.weights(result.out)
    for tower in ("image", "text"):
        for name, part in getattr(before, tower).state_dict().items():
            assert torch.equal(after[f"{tower}.{name}"], part), name
    shutil.rmtree(sources)
    again = robot.train(eval_only=True, eval_data_dir=store, out=result.out, cpu=True).validation["mean"]
    assert again["traj_pos_l2"] == pytest.approx(result.validation["mean"]["traj_pos_l2"], rel=1e-5)
    assert np.isfinite(robot.Policy.load(result.out).act(stores.observation(stores.arrays()))).all()


def test_a_tuned_backbone_has_its_own_rate(folders, store, tmp_path):
    names = {"backbone": str(folders / "resnet"), "text_encoder": str(folders / "bert")}
    tuned = {"finetune_backbone": True, "finetune_text_encoder": True, "backbone_lr": 1e-5, "wd": 0, "train_iters": 1}
    after = tiny.weights(stores.train(store, tmp_path / "run", **names, **tuned).out)
    before = load_encoders(*locate_encoders(ModelSettings(**names)))
    for tower, rate in (("image", 1e-5), ("text", 1e-3)):  # Adam's first step is as long as the rate.
        weights = getattr(before, tower).state_dict().items()
        assert max((after[f"{tower}.{name}"] - part).abs().max() for name, part in weights) == pytest.approx(
            rate, rel=0.02
        )


def test_kept_features_are_computed_once_and_change_no_bit(folders, store, tmp_path, monkeypatch):
    seen, forward = [], ImageEncoder.forward
    monkeypatch.setattr(ImageEncoder, "forward", lambda own, images: seen.append(len(images)) or forward(own, images))
    options = {"backbone": str(folders / "resnet"), "augment": False, "train_iters": 6}
    kept = tiny.column(stores.train(store, tmp_path / "kept", **options).out, "loss")
    assert sum(seen) == 1 + 10  # The probe of its widths, and each row.
    assert kept == tiny.column(stores.train(store, tmp_path / "anew", memory_limit=0, **options).out, "loss")


def test_an_encoder_of_the_wrong_kind_is_refused(folders, store, tmp_path):
    with pytest.raises(TiltyardError, match=r"--backbone .* is not an encoder of pixel_values"):
        stores.train(store, tmp_path / "run", backbone=str(folders / "bert"))
