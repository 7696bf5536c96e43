"""Images, against the stock processor and the stock model."""

import base64
import io
import json
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
import tiny
import torch
import transformers
from datasets import Dataset
from datasets import Image as ImageFeature
from families import TOWER, text_config
from PIL import Image, ImageCms
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import tiltyard
from tiltyard.core.storage import read_log, read_record
from tiltyard.data.images.image_ref import ImageRef
from tiltyard.data.rows.layouts import ReadReport, read_rows
from tiltyard.data.settings import ReadSettings
from tiltyard.models.vision import without_video

# Like many real ones, this template reads only lists of parts.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' }}{% for p in m['content'] %}"
    "{{ 'IMAGE' if p['type'] == 'image' else p['text'] }}{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
COLOURS = {"red": (220, 0, 0), "blue": (0, 0, 220)}
QUICK = {"holdout": 0, "max_steps": 1, "cpu": True}


def save_viewer(kind, folder):
    marks = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tiles = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer = tiny.make_tokenizer(TEMPLATE.replace("IMAGE", "<boi>" if kind == "gemma3" else "<image>"))
    tokenizer.add_special_tokens({"additional_special_tokens": [*marks.values(), *tiles]})
    tokenizer._set_model_specific_special_tokens(marks)
    soft, own = tokenizer.convert_tokens_to_ids("<image>"), {"chat_template": tokenizer.chat_template}
    tower = TOWER
    if kind == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        processor = transformers.Idefics3Processor(transformers.Idefics3ImageProcessorPil(**sizes), tokenizer, 4, **own)
        parts = {"text_config": text_config("Llama", tokenizer), "image_token_id": soft, "pad_token_id": 0}
    elif kind == "qwen3_vl":
        sizing = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 512})
        processor = without_video(transformers.Qwen3VLProcessor)(sizing, tokenizer, **own)
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        text = tiny.GROUPED | {"vocab_size": len(tokenizer), "rope_parameters": rope, "initializer_range": 0.2}
        parts = {"text_config": text, "image_token_id": soft}
        tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
        tower |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    else:
        sizing = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        processor = transformers.Gemma3Processor(sizing, tokenizer, image_seq_length=4, **own)
        parts = {"text_config": text_config("Gemma 3", tokenizer), "image_token_index": soft, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vision_config=tower, initializer_range=0.2, **parts)
    model = AutoModelForImageTextToText.from_config(config)
    for part in (part for name, part in model.named_parameters() if "mm_input_projection" in name):
        torch.nn.init.normal_(part, std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    return save_viewer("idefics3", tmp_path_factory.mktemp("viewer"))


def drawn(seed, size=(24, 16)):
    noise = np.random.default_rng(seed).integers(0, 30, (*size[::-1], 3))
    return Image.fromarray((noise + [*COLOURS.values()][seed % 2]).astype(np.uint8))


def encoded(image, kind="png", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def questions(folder, count=3):
    """A file of rows beside its images."""
    rows = []
    for at in range(count):
        drawn(at).save(folder / f"{at}.png")
        asked = ("What colour?", "Say the colour.")
        rows += [{"image": f"{at}.png", "prompt": one, "answer": [*COLOURS][at % 2]} for one in asked]
    return tiny.write_rows(folder / "rows.jsonl", rows)


def stock_inputs(folder, image, question):
    kind = transformers.PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(folder))]
    processor = without_video(kind).from_pretrained(folder, backend="pil")
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    return processor, processor.apply_chat_template(asked, add_generation_prompt=True), [[image]]


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_vl"])
def test_the_loss_and_the_answers_are_the_stock_models(kind, tmp_path, capsys):
    base, data = save_viewer(kind, tmp_path / "base"), questions(tmp_path)
    stock, logprobs, answers = AutoModelForImageTextToText.from_pretrained(base).eval(), [], []
    for row in read_log(data):
        processor, text, images = stock_inputs(base, Image.open(tmp_path / row["image"]), row["prompt"])
        asked, whole = (
            processor(text=[x], images=images, return_tensors="pt") for x in (text, f"{text}{row['answer']}<|im_end|>")
        )
        start, ids = asked.input_ids.shape[1], whole.input_ids[0]
        logprobs.append(stock(**whole).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]))
        written = stock.generate(**asked, max_new_tokens=3, do_sample=False, eos_token_id=None)[0, start:]
        answers.append(processor.tokenizer.decode(written))
    tiltyard.sft(base, data, tmp_path / "run", **QUICK)
    assert tiny.column(tmp_path / "run", "loss") == pytest.approx([-torch.cat(logprobs).mean().item()], rel=1e-4)
    assert ("take the plain path" in capsys.readouterr().err) == (kind != "idefics3")
    assert not any("vision" in name for name in tiny.weights(tmp_path / "run"))
    tiltyard.predict(base, data, tmp_path / "said.jsonl", max_new_tokens=3)
    assert [row["prediction"] for row in read_log(tmp_path / "said.jsonl")] == answers
    assert tiltyard.chat(base, max_new_tokens=3).ask("What colour?", images=[drawn(1)])[0].text == answers[2]


def test_a_run_reads_each_image_once_splits_by_image_and_shows_the_pictures(viewer, tmp_path, monkeypatch, cli):
    tower, seen = transformers.Idefics3Model.get_image_features, []
    monkeypatch.setattr(
        transformers.Idefics3Model, "get_image_features", lambda *x, **y: seen.append(1) or tower(*x, **y)
    )
    data, out = questions(tmp_path, 30), tmp_path / "run"
    words = ["sft", "--model", viewer, "--data", data, "--out", out, "--holdout", 24, "--labels", "auto", "--lr", 0.01]
    code, printed, _ = cli(*words, "--epochs", 6, "--image-options.do_image_splitting", "False", "--json")
    result = json.loads(printed)["duel"]
    assert (code, result["n"], result["challenger"]) == (0, 12, 1)
    assert len(seen) == (30 + 1) + 2 * (12 + 1)  # Each model that is loaded checks one image against the stock way.
    assert read_record(out / "run.json")["path"] == "lean"
    assert (out / "report.html").read_text().count('src="data:image/jpeg;base64,') >= 24
    exported = tiltyard.export(out, tmp_path / "out", drift=False).out
    assert not AutoProcessor.from_pretrained(exported, backend="pil").image_processor.do_image_splitting
    assert tiltyard.check(exported, viewer).ok
    assert tiltyard.duel(exported, viewer, out / "holdout.jsonl", tmp_path / "again").challenger == 1
    assert "that the challenger was trained on" in tiltyard.duel(out, viewer, data, tmp_path / "seen", limit=30).summary


def test_questions_about_one_image_share_its_tokens_and_pairs_train(viewer, tmp_path):
    rows = [row | {"image": tmp_path / row["image"]} for row in read_log(questions(tmp_path, 8))]
    tiltyard.sft(viewer, rows, tmp_path / "sft", batch_size=2, **QUICK)
    model = tiltyard.load(viewer)
    parts = [{"type": "image", "image": drawn(0)}, {"type": "text", "text": "Well?"}]
    twice = [
        {"messages": [{"role": "user", "content": parts * count}, {"role": "assistant", "content": "a"}]}
        for count in (1, 2)
    ]
    together, apart = tiltyard.logprobs(model, twice), [tiltyard.logprobs(model, [one])[0] for one in twice]
    torch.testing.assert_close(together, apart, atol=1e-4, rtol=0)
    assert model.tokens_computed < model.tokens_given - 20
    pairs = [{"image": x["image"], "prompt": x["prompt"], "chosen": x["answer"], "rejected": "green"} for x in rows]
    options = {"holdout": 0, "batch_size": 2, "lr": 0.01, "schedule": "constant", "warmup": 0}
    for folder, steps in [("whole", 4), ("parts", 2), ("parts", 4)]:
        tiltyard.dpo(viewer, pairs, tmp_path / folder, max_steps=steps, **options)
    assert tiny.column(tmp_path / "whole", "loss")[0] == pytest.approx(np.log(2), abs=1e-4)
    torch.testing.assert_close(tiny.weights(tmp_path / "parts"), tiny.weights(tmp_path / "whole"), atol=0, rtol=0)


def test_a_recipe_sees_that_an_image_has_changed(viewer, tmp_path):
    recipe = {"out": tmp_path / "out", "model": viewer, "stages": [{"sft": {"data": str(questions(tmp_path))}}]}
    before = tiltyard.run(recipe, plan_only=True).stages[0].name
    drawn(9).save(tmp_path / "0.png")
    assert tiltyard.run(recipe, plan_only=True).stages[0].name != before


def read(source, **settings):
    return read_rows(source, ReadSettings(**settings), ReadReport(), accepts_images=True)


def test_every_layout_gives_one_row(tmp_path):
    (image := drawn(0)).save(path := tmp_path / "a.png")
    url, text = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}", {"type": "text", "text": "Hi"}

    def talk(*parts, **columns):
        return [
            {"messages": [{"role": "user", "content": [*parts, text]}, {"role": "assistant", "content": [text]}]}
            | columns
        ]

    plain = {"prompt": "Hi", "answer": "Hi"}
    stored = Dataset.from_list([plain | {"image": image}]).cast_column("image", ImageFeature())
    stored.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.csv").write_text("Image;Prompt;Answer\n.\\a.png;Hi;Hi\n")
    sources = [
        *(stored, tmp_path / "rows.parquet", tmp_path / "rows.csv", [plain | {"images": [str(path)]}]),
        *(talk({"type": "image"}, images=[image]), talk(image=url), [plain | {"prompt": "<image>Hi", "image": path}]),
        *(talk({"type": "image_url", "image_url": {"url": url}}), talk({"type": "image", "path": str(path)})),
    ]
    assert {json.dumps(read(source)[0].messages) for source in sources} == {json.dumps(read(sources[0])[0].messages)}
    assert read(sources[0])[0].messages[0]["images"][0].open().tobytes() == image.tobytes()


def test_files_read_as_a_viewer_shows_them():
    image, exif = drawn(0), Image.Exif()
    exif[0x0112] = 6
    turned = encoded(image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert ImageRef.read(turned) == ImageRef.read(encoded(image))
    tagged = {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}
    for content, colour in [
        (encoded(Image.new("L", (8, 8), 90)), (90, 90, 90)),
        (encoded(Image.new("I;16", (8, 8), 90 * 257)), (90, 90, 90)),
        (encoded(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "jpeg"), (0, 255, 255)),
        (encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (8, 8), (255, 0, 0, 128)), **tagged), (255, 127, 127)),
        (encoded(Image.new("P", (8, 8)), "gif", transparency=0), (255, 255, 255)),
    ]:
        assert ImageRef.read(content).open().getpixel((3, 3)) == pytest.approx(colour, abs=2)


def test_a_bad_image_is_a_broken_row_and_a_text_model_is_shown_none(llama, tmp_path):
    good = read_log(questions(tmp_path, 1))[0]
    (tmp_path / "cut.png").write_bytes(encoded(drawn(0))[:99])
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    faults = {
        "none.png": "does not exist",
        "cut.png": "cannot be read",
        "huge.png": "more than",
        "rows.jsonl": "none of",
    }
    for name, fault in faults.items():
        data = tiny.write_rows(tmp_path / "bad.jsonl", [good, good | {"image": name}])
        with pytest.raises(tiltyard.TiltyardError, match=f"line 2: the image '{name}' .*{fault}"):
            read(data)
        assert len(read(data, skip_bad_rows=True)) == 1
    assert tiltyard.inspect(llama, data).rows == 2
    with pytest.raises(tiltyard.TiltyardError, match="reads no images"):
        tiltyard.inspect(llama, tmp_path / "rows.jsonl", image_column="image")


def test_a_url_is_fetched_only_when_asked(tmp_path):
    drawn(0).save(tmp_path / "a.png")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        rows = [{"image": f"http://127.0.0.1:{server.server_port}/a.png", "prompt": "Hi", "answer": "Hi"}]
        with pytest.raises(tiltyard.TiltyardError, match="--fetch-images"):
            read(rows)
        Thread(target=server.handle_request).start()
        assert read(rows, fetch_images=True)[0].messages[0]["images"] == [ImageRef.read(tmp_path / "a.png")]
