"""A decoy key goes through every free-form setting of every command, and then every byte is searched for it."""

import json
import re
import shutil
import typing
from pathlib import Path

import pytest
import tiny
import yaml
from commands import COMMANDS, FIXTURE, GRPO, LABELLED, MARKED
from loopback import serving
from released import jobs_baec5b2
from released.write import lenient

import tiltyard
from tiltyard import TiltyardError
from tiltyard.core import keys
from tiltyard.core.settings import Settings
from tiltyard.core.storage import read_record
from tiltyard.search.settings import AutoSettings, TuneSettings
from tiltyard.serving.settings import ServeSettings

DECOY = "Zq7decoy4Xk9"
# No list of suspicious names would hold these.
KWARGS = {"colour": DECOY, "extra": {"X-Session": f"Bearer {DECOY}"}, "where": [f"db://me:{DECOY}@host/shop"]}
# What these hold is shown to a model or saved as a part of one, so it cannot be kept from the run's folder.
CONTENT = re.compile(r"(.*[._])?(system|rubric|chat_template|add_tokens|none_label)")
PLUGINS = '''
import tiltyard


class Shop:
    def __init__(self, **kwargs):
        self.kwargs = kwargs

    def reset(self, **_):
        return None

    def order(self) -> str:
        """Order something."""
        raise ValueError(f"401 for {self.kwargs}")

    def get_reward(self):
        return 1.0


class Loss(tiltyard.PolicyLoss):
    def __init__(self, **kwargs):
        pass


def rows(**kwargs):
    return [{"prompt": f"Say {at}", "answer": "yes"} for at in range(12)]


def reward(completions, **kwargs):
    return [len(str(one)) for one in completions]


def broken(**kwargs):
    raise ValueError(f"401 for {kwargs}, and for {kwargs['extra']['X-Session'].split()[1]}")


def orders(messages):
    call = {"function": {"name": "order", "arguments": "{}"}}
    return "Done." if len(messages) > 1 else {"role": "assistant", "content": "", "tool_calls": [call]}
'''
PLAYED = {"environment": "keyed.py:Shop", "environment_kwargs": KWARGS, "max_turns": 2}
EVERY_COMMAND = {name: (kind, options) for name, (_, kind, options) in COMMANDS.items()} | {
    "auto": (AutoSettings, {"data": "labelled.jsonl", "out": "new", "holdout": 2, "minutes": 1e-6}),
    "tune": (TuneSettings, COMMANDS["sft"][2] | {"minutes": 0.005, "max_steps": 1}),
    "serve": (ServeSettings, {"model": "model", "port": 0, "cpu": True}),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, hub):
    """A copy of the stored fixtures, with the caches inside it. The Hub is a stand-in, and no server waits."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored", symlinks=True))
    for chart in ("curves", "coverage", "interval", "precision_recall", "quality_against_cost"):
        monkeypatch.setattr(f"tiltyard.report.charts.{chart}", lambda *_, **__: "")  # Drawing is most of the time.
    monkeypatch.setattr("uvicorn.Server.run", lambda *_, **__: None)
    monkeypatch.setattr(keys, "_watched_texts", {})
    Path("keyed.py").write_text(PLUGINS)
    tiny.write_rows(Path("marked.jsonl"), MARKED)
    tiny.write_rows(Path("labelled.jsonl"), LABELLED)


def flags(options, prefix=""):
    words = []
    for name, value in options.items():
        flag = f"--{prefix}{name if prefix else name.replace('_', '-')}"
        if isinstance(value, dict):
            words += flags(value, prefix=f"{flag[2:]}.")
        elif isinstance(value, bool):
            words.append(f"{flag}={value}")
        else:
            words += [flag, json.dumps(value) if isinstance(value, list) else value]
    return words


def command_line(name, changes):
    """The words of a tiny job, with `changes` by dotted key."""
    if name == "grpo":
        Path("grpo.yaml").write_text(yaml.safe_dump(GRPO))
        settings = (f"{key}={json.dumps(value)}" for key, value in changes.items())
        return ["grpo", "grpo.yaml", *(word for setting in settings for word in ("--set", setting))]
    options = EVERY_COMMAND[name][1] | {"kto": {"data": "marked.jsonl"}, "chat": {"prompt": "Hi"}}.get(name, {})
    return [*name.split(), *flags(options | changes)]


def open_fields(kind, prefix=""):
    """Yield (the dotted key, whether it takes a mapping) for each setting that takes any text or any mapping."""
    for name, field in kind.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield from open_fields(field.annotation, f"{name}.")
        elif typing.get_origin(field.annotation) is dict:
            yield prefix + name, True
        elif re.search(r"\b(str|Any|SecretStr)\b", str(field.annotation)) and not CONTENT.fullmatch(name):
            yield prefix + name, False


def leaks(*printed):
    """Return each file, file name and printed line that holds the decoy."""
    found = [line for text in printed for line in str(text).splitlines() if DECOY in line]
    for path in Path().rglob("*"):
        if DECOY in path.name or (path.is_file() and DECOY.encode() in path.read_bytes()):
            found.append(str(path))
    return found


@pytest.mark.parametrize("name", EVERY_COMMAND)
def test_no_setting_of_any_command_leaks_a_key(name, cli):
    found = {}
    with serving(lenient if name == "agent judge" else lambda _: {"explanation": "", "winner": "A"}) as server:
        url = f"{server.url.replace('://', f'://me:{DECOY}@')}?sig={DECOY}#model"
        judged = {"base_url": server.url} if "judge" in name else {}
        for key, takes_mapping in open_fields(EVERY_COMMAND[name][0]):
            if name == "auto" and key not in ("data", "model", "king"):  # The rest are sft's, and a race each is slow.
                continue
            changes = judged | {key: KWARGS if takes_mapping else url}
            if key == "environment_kwargs":
                changes |= PLAYED
            if leaked := leaks(*cli(*command_line(name, changes))):
                found[key] = leaked
            shutil.rmtree("new", ignore_errors=True)
    assert found == {}


def grpo_with_plugins(rows="rows", reward="reward"):
    return {
        "data": {"provider": f"keyed.py:{rows}", "kwargs": KWARGS, "holdout": 4},
        "objective": {"class_path": "keyed.py:Loss", "kwargs": KWARGS},
        "rewards": {"functions": [f"keyed.py:{reward}"], "kwargs": {f"keyed.py:{reward}": KWARGS}},
        "environment": {"class_path": "keyed.py:Shop", "kwargs": KWARGS, "max_turns": 1},
        "auth": {"wandb_api_key": DECOY},
    }


def test_plugins_get_their_keys_and_the_folder_the_page_and_the_upload_do_not(cli, hub):
    changes = grpo_with_plugins() | {"notes.mine": DECOY, "environment.kwargs.pin": 73519046}
    code, *printed = cli(*command_line("grpo", changes), "--push-to-hub", "me/model")
    assert code == 0 and b"## Training" in hub.files["README.md"]
    assert leaks(*printed, *hub.files.values()) == []
    assert "73519046" not in Path("new/run.json").read_text() + Path("new/report.html").read_text()


def test_a_recipe_stores_no_key_of_any_stage(cli):
    sft = {"data": "rows.jsonl", "max_steps": 1, "holdout": 0, "cpu": True}
    duel = {"data": "rows.jsonl", "limit": 2, "max_new_tokens": 2, "environment": "keyed.py:Shop", "cpu": True}
    Path("recipe.yaml").write_text(
        yaml.safe_dump({"out": "new", "model": "model", "stages": [{"sft": sft}, {"duel": duel}]})
    )
    code, *printed = cli("run", "recipe.yaml", "--set", f"stages.1.duel.environment_kwargs=colour: {DECOY}")
    assert code == 2 and len(list(Path("new").rglob("duel.json"))) == 1
    assert leaks(*printed) == []


@pytest.mark.parametrize("plugin", ["rows", "reward"])
def test_an_error_that_quotes_its_keyword_arguments_names_them_instead(plugin):
    with pytest.raises(TiltyardError, match=r"401 for .*<colour>") as raised:
        tiltyard.grpo(GRPO | grpo_with_plugins(**{plugin: "broken"}))
    assert leaks(raised.value) == []


def test_a_tools_error_reaches_the_model_and_the_log_without_the_key():
    tiltyard.duel("keyed.py:orders", "keyed.py:orders", "rows.jsonl", "new", limit=2, **PLAYED)
    assert "401 for" in Path("new/king.jsonl").read_text()
    assert leaks() == []


@pytest.mark.parametrize(
    "words",
    [
        ["sft", "--model", "model", f"--api-key={DECOY}"],
        [f"--api-key={DECOY}", "sft"],
        ["grpo", "grpo.yaml", f"auth.hf_api_key={DECOY}"],
        [
            "predict",
            "--model",
            "model",
            "--data",
            "rows.jsonl",
            "--out",
            "a.csv",
            "--environment-kwargs.h",
            "Bearer",
            DECOY,
        ],
        [
            "predict",
            "--model",
            "model",
            "--data",
            "rows.jsonl",
            "--out",
            "a.csv",
            "--environment-kwargs",
            f'{{"a": {DECOY}}}',
        ],
    ],
)
def test_a_usage_error_quotes_no_stray_word(cli, words):
    code, _, printed = cli(*words)
    assert (code, len(printed.splitlines()), leaks(printed)) == (1, 1, [])


def test_a_run_resumes_with_the_same_key_under_another_salt_and_refuses_another_key(monkeypatch):
    def stored():
        return read_record(Path("new/run.json"))["settings"]["environment"]["kwargs"]["colour"]

    config = GRPO | {"environment": grpo_with_plugins()["environment"]}
    tiltyard.grpo(config)
    first = stored()
    monkeypatch.setattr(keys, "_SALT", "0" * 16)  # As in another process.
    assert tiltyard.grpo(config, ["trainer.max_steps=3"]).steps == 3
    assert stored() != first
    with pytest.raises(TiltyardError, match=r"a value in environment\.kwargs has changed"):
        tiltyard.grpo(config, ["trainer.max_steps=4", "environment.kwargs.colour=another"])


def test_a_key_that_the_release_stored_is_not_published_or_drawn_and_goes_when_the_run_resumes(hub, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE.with_name("stored-baec5b2"), "released"))
    key = jobs_baec5b2.SHOP["api_key"].encode()
    run = Path("sft-environment")
    assert key in (run / "run.json").read_bytes()
    tiltyard.publish(run, "me/model")
    assert key not in b"".join([*hub.files.values(), tiltyard.write_report(run).read_bytes()])
    jobs_baec5b2.TRAINING[run.name](run, 5)
    assert [path for path in run.rglob("*") if path.is_file() and key in path.read_bytes()] == []


def test_what_cannot_be_a_key_stays_readable():
    words = ["--lr=1e-3", "--system", "Note: x=1", "--set", "trainer.optim=adamw", "--environment-kwargs.bonus", "0.25"]
    assert keys.safe_command(words, declared={"trainer.optim"}) == words
    given = {"bonus": 0.25, "size": 2000, "rate": "1e-6", "strict": True, "tasks": "rows.jsonl", "steps": [1, 2]}
    assert keys.hashed(given) == given
    for unsafe in (4096, "1234", "easy", [1, "easy"], {"sk-31415926": True}):
        assert keys.hidden({"value": unsafe}) == {"value": "HIDDEN"}


@pytest.mark.parametrize("line", [f"{{hf_api_key: *{DECOY}}}", f"{{hf_api_key: !{DECOY} }}", f"{{hf_api_key:{DECOY}}}"])
def test_an_error_in_yaml_quotes_no_value(cli, line):
    Path("grpo.yaml").write_text(f"{yaml.safe_dump(GRPO)}auth: {line}\n")
    code, _, printed = cli("grpo", "grpo.yaml")
    assert (code, len(printed.splitlines()), DECOY in printed) == (1, 1, False)


def test_an_error_names_the_environment_variable_whose_key_it_quotes(monkeypatch):
    monkeypatch.setenv("SHOP_LOGIN", DECOY)
    monkeypatch.setenv("OPENROUTER_API_KEY", "open-sesame")
    monkeypatch.setenv("MODEL", "Qwen/Qwen3-0.6B")
    error = TiltyardError(f"Qwen/Qwen3-0.6B: 401 for {DECOY} and open-sesame")
    assert str(error) == "Qwen/Qwen3-0.6B: 401 for <$SHOP_LOGIN> and <$OPENROUTER_API_KEY>"


def test_a_keyword_argument_is_found_in_its_escaped_spellings_and_not_inside_other_words():
    keys.watch_for({"pin": "gr\xfcn/sesame", "column": "answer"})
    assert keys.redacted(r"/orders?pin=gr%C3%BCn%2Fsesame gr\u00fcn/sesame") == "/orders?pin=<pin> <pin>"
    assert keys.redacted("No answers under 'answer'. Pass --answer-column.") == (
        "No answers under '<column>'. Pass --answer-column."
    )
