"""Puts gpufleet's tags in GCP's terms: labels, or a description on what cannot have labels."""

import hashlib
import re
from collections.abc import Mapping

from gpufleet.clouds.base import BACKEND_TAG, OWNER_TAG, PROJECT_TAG, STACK_TAG
from gpufleet.errors import BadInput

_MAX_LENGTH = 63
_OWN_TAGS = {
    "project": PROJECT_TAG,
    "stack": STACK_TAG,
    "owner": OWNER_TAG,
    "backend": BACKEND_TAG,
}


def label_value(text: str) -> str:
    """Returns text as a label's value.

    One that had to be respelled gets a digest, so `Train` is never taken for `train`.
    """
    plain = _respelled(text)
    if plain == text:
        return text
    return f"{plain[: _MAX_LENGTH - 9]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def as_labels(tags: Mapping[str, str]) -> dict[str, str]:
    labels, origins = {}, dict[str, str]()
    for tag, value in tags.items():
        key = _respelled(tag if re.match("[A-Za-z]", tag) else f"tag-{tag}")
        if origins.setdefault(key, tag) != tag:
            raise BadInput(f'the tags "{origins[key]}" and "{tag}" are one label on GCP: "{key}"')
        labels[key] = label_value(value) if tag in _OWN_TAGS.values() else _respelled(value)
    return labels


def as_description(tags: Mapping[str, str]) -> str:
    """Returns only gpufleet's own tags as a description: a service account's holds 256 bytes."""
    pairs = (f"{word}={label_value(tags[tag])}" for word, tag in _OWN_TAGS.items() if tag in tags)
    return " ".join(["gpufleet", *pairs])


def tags_in(labels: Mapping[str, str], description: str) -> dict[str, str]:
    """Returns gpufleet's own tags, from wherever a resource holds them: none if it is not ours."""
    found = {tag: labels[key] for tag in _OWN_TAGS.values() if (key := _respelled(tag)) in labels}
    if not found and re.fullmatch(r"gpufleet( \w+=\S*)+", description):
        pairs = dict(re.findall(r"(\w+)=(\S*)", description))
        found = {tag: pairs[word] for word, tag in _OWN_TAGS.items() if word in pairs}
    return found if STACK_TAG in found else {}


def _respelled(text: str) -> str:
    return re.sub(r"[^a-z0-9_-]", "-", text.lower())[:_MAX_LENGTH]
