"""Keep keys and passwords out of everything that is stored or printed.

No list of suspicious names is complete, so the rule here is about what is known to be safe. A declared setting with a
single value is safe, unless it holds a URL with a user part or a query. A mapping among the settings is free-form: it
holds keyword arguments or headers for other code, under any names. Of its values, only those that cannot be a key are
safe. Any other is stored as a salted hash, which is enough to tell whether a resumed run was given the same value.
"""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote

HIDDEN = "HIDDEN"
_HASH = re.compile(r"salted-hash:(?P<salt>[0-9a-f]{16}):[0-9a-f]{32}")
_SALT = secrets.token_hex(8)
# PBKDF2 takes about 10 ms for this many, which slows the guessing of a short password.
_HASH_ROUNDS = 50_000
# A larger mapping is hashed whole, so that hashing stays quick.
_MAX_ENTRIES = 32
# A word of at most 40 characters and two digits, such as `api_key`, `X-Token` or `f1`.
_NAME = re.compile(r"(?=.{1,40}$)\D*(\d\D*){0,2}")
# A number with at most three digits that are not 0, such as 256, 0.05 or 1e-6.
_SHORT_NUMBER = re.compile(r"[-+]?(?=\.?\d)[0.]*([1-9]\.?(\d\.?){0,2}[0.]*)?(e[-+]?\d{1,3})?", re.IGNORECASE)
_URL = re.compile(
    r"""(?P<scheme>\w\w://?)  # A URL that was read as a path has lost one slash.
    (?P<user>[^\s/]*@ | [^\s/:]*:(?!\d+[/?\#])\S{0,256}@)?  # The second form is a password with a slash in it.
    (?P<place>[^\s?"'<>]*)
    (?P<query>\?[^\s\#"'<>]+)?""",
    re.VERBOSE,
)
# A shorter text would be found inside ordinary words.
_SHORTEST_IN_MESSAGES = 6
# The variables from which Tiltyard and its clients read keys.
_KEY_VARIABLE = re.compile(r"HF_TOKEN|\w+_API_KEY")
# A run of letters and digits that is too long for a word or a version, as generated keys have.
_RANDOM_RUN = re.compile(r"(?<![A-Za-z\d])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12}")
# Each text that user code was given, with the name that stands for it in a message.
_watched_texts: dict[str, str] = {}


def hashed(value: Any) -> Any:
    """Return the JSON value of one setting, with each part that is not known to be safe as a salted hash."""
    return _replace_unsafe(value, lambda part: part if _is_hash(part) else _salted_hash(part, _SALT))


def hidden(value: Any) -> Any:
    """Return a stored setting as a page shows it, with the word HIDDEN for each hash and each unsafe part."""
    return _replace_unsafe(value, lambda _: HIDDEN)


def shown_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in a run's or a duel's record as a page shows them, each under its dotted key."""
    has_sections = record.get("kind") == "grpo"
    shown: dict[str, Any] = {}
    for name, value in record.get("settings", {}).items():
        if has_sections and isinstance(value, dict):
            shown |= {f"{name}.{key}": hidden(part) for key, part in value.items()}
        else:
            shown[name] = hidden(value)
    return shown


def same_value(stored: Any, current: Any) -> bool:
    """Return whether a setting's stored form was made from the value `current`."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return stored.keys() == current.keys() and all(same_value(stored[name], current[name]) for name in stored)
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(same_value, stored, current))
    stored_hash = _HASH.fullmatch(stored) if isinstance(stored, str) else None
    if stored_hash:
        return bool(stored == _salted_hash(current, stored_hash["salt"]))
    return bool(stored == current)


def safe_command(words: list[str], declared: set[str]) -> list[str]:
    """Return a command line with the word HIDDEN for each value that is not known to be safe.

    `declared` holds the dotted keys of the declared settings, which are the ones that `--set` may show.
    """
    shown = []
    flag = ""
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            safe_value = _safe_argument(flag, value, declared) if value else ""
            shown.append(flag + equals + safe_value)
            if equals:  # The flag has had its value, so the next word is not its.
                flag = ""
        else:
            shown.append(_safe_argument(flag, word, declared))
            flag = ""
    return shown


def watch_for(options: Mapping[str, Any]) -> None:
    """Note the keyword arguments that user code is about to get, so that `redacted` can find them in its errors."""
    for name, value in options.items():
        for text in _texts_in(value):
            if len(text) >= _SHORTEST_IN_MESSAGES and not _cannot_be_a_key(text):
                _watched_texts.setdefault(text, f"<{name}>")


def redacted(message: str) -> str:
    """Return an error or a warning without the keys that it quotes.

    Those are the values that `watch_for` noted, keys in environment variables, and any URL's user part and query.
    """
    placeholders = _variables_in(message) | _watched_texts
    for secret in sorted(placeholders, key=len, reverse=True):
        if not secret.isalpha():
            message = message.replace(secret, placeholders[secret])
        elif secret in message:
            message = _replace_word(message, secret, placeholders[secret])
    return _URL.sub(_bare_url, message)


def _replace_word(message: str, word: str, placeholder: str) -> str:
    """Replace a plain word, such as `answer`, where it stands alone, and not inside another word or a flag."""
    # Flags are matched first, only so that they are passed over whole.
    flag_or_word = rf"--[a-z-]+|(?<![^\W\d_]){word}(?![^\W\d_])"
    return re.sub(flag_or_word, lambda match: placeholder if match[0] == word else match[0], message)


def _variables_in(message: str) -> dict[str, str]:
    """Return each environment variable's value that is in `message` and may be a key, with a name to stand for it."""
    placeholders = {}
    for name, value in os.environ.items():
        text = value.strip()
        if len(text) < _SHORTEST_IN_MESSAGES or text not in message or _cannot_be_a_key(text):
            continue
        if _KEY_VARIABLE.fullmatch(name) or _RANDOM_RUN.search(text):
            placeholders[text] = f"<${name}>"
    return placeholders


def _replace_unsafe(value: Any, replace: Callable[[Any], Any], free_form: bool = False) -> Any:
    """Return a JSON value with `replace(part)` for each unsafe part. All that is inside a mapping is `free_form`."""
    if isinstance(value, dict):
        if len(value) > _MAX_ENTRIES or not all(_NAME.fullmatch(name) for name in value):
            return replace(value)
        return {name: _replace_unsafe(part, replace, free_form=True) for name, part in value.items()}
    if isinstance(value, list) and not free_form:
        return [_replace_unsafe(part, replace) for part in value]
    if free_form:
        return value if _cannot_be_a_key(value) else replace(value)
    return replace(value) if _is_hash(value) or _has_private_url(value) else value


def _cannot_be_a_key(value: Any) -> bool:
    """Return whether a value is empty, a truth value, a short number, a path that exists, or a list of these."""
    if isinstance(value, list):
        return all(map(_cannot_be_a_key, value))
    text = str(value)
    if text.lower() in ("", "none", "null", "true", "false") or _SHORT_NUMBER.fullmatch(text):
        return True
    return os.path.exists(text)  # noqa: PTH110 (it never raises)


def _has_private_url(value: Any) -> bool:
    """Return whether a value holds a URL with a user part or a query, either of which may be a secret."""
    return isinstance(value, str) and any(url["user"] or url["query"] for url in _URL.finditer(value))


def _bare_url(url: re.Match[str]) -> str:
    """Return a URL with its user part and its query hidden."""
    user = f"{HIDDEN}@" if url["user"] else ""
    query = f"?{HIDDEN}" if url["query"] else ""
    return url["scheme"] + user + url["place"] + query


def _is_hash(value: Any) -> bool:
    return isinstance(value, str) and bool(_HASH.fullmatch(value))


def _salted_hash(value: Any, salt: str) -> str:
    return _hash_of_text(json.dumps(value, sort_keys=True), salt)


@lru_cache(maxsize=1024)
def _hash_of_text(text: str, salt: str) -> str:
    derived = hashlib.pbkdf2_hmac("sha256", text.encode(), salt.encode(), _HASH_ROUNDS, dklen=16)
    return f"salted-hash:{salt}:{derived.hex()}"


def _safe_argument(flag: str, value: str, declared: set[str]) -> str:
    """Return what may be shown of the value that follows `flag`. A positional argument has no flag."""
    if flag == "--set":
        key, _, value = value.partition("=")
        within_stage = re.sub(r"^stages\.\d+\.\w+\.", "", key.strip())
        is_mapping = bool(re.search(r"{|:\s", value))  # The value is YAML.
        return f"{key}={_safe_value(value, free_form=is_mapping or within_stage not in declared)}"
    return _safe_value(value, free_form="." in flag)


def _safe_value(text: str, free_form: bool) -> str:
    if free_form or text.lstrip().startswith(("{", "[")):
        return text if _cannot_be_a_key(text) else HIDDEN
    return HIDDEN if _has_private_url(text) else text


def _texts_in(value: Any) -> Iterator[str]:
    """Yield each text in a value, and the pieces that an error might quote alone: a bearer token, a URL's password."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for part in value:
            yield from _texts_in(part)
    elif isinstance(value, str | int):
        text = str(value)
        yield text
        yield repr(text)[1:-1]
        # As it is spelt in JSON, in bytes and in a URL.
        encoded = text.encode(errors="replace")
        yield from (json.dumps(text)[1:-1], repr(encoded)[2:-1])
        yield from (quote(encoded), quote(encoded, safe=""), quote_plus(encoded))
        yield from (word for word in re.split(r"[\s;,=:]+", text) if not _NAME.fullmatch(word))
        yield from re.findall(r"^(?:Bearer|Basic|Token) (\S+)$", text, re.IGNORECASE)
        for url in _URL.finditer(text):
            _, _, password = (url["user"] or "").removesuffix("@").rpartition(":")
            yield unquote(password)
            query = (url["query"] or "").removeprefix("?")
            yield from (query_value for _, query_value in parse_qsl(query))
