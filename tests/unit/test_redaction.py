"""A secret is masked in the forms that real shells and libraries print it in."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.agent.job.redaction import Redactor
from gpufleet.control.sweep.metrics import read_metrics
from gpufleet.review.redaction import redacted
from tests.review.support import report_of

# Every part of each secret holds a Z, and nothing else that is printed does.
SECRETS = [
    "Zpa'ssZ$w0rd\\fakeZ",
    "Za\"Zb'Zc`Z!Z&Z<Z>Z%Z",
    'Za"Zb/Z+Z=',
    "Zone  Ztwo\tZit's Z(four)",
    "ZpäZssZ€Z😀Z\x1bZ",
    "-----BEGIN Z KEY-----\nZline1+AAAA/fake\nZline2BBBBfake\nZQ==\n-----END Z KEY-----\n",
    "Zfirst line\r\nZ2\r\nZthird line",
]
SHELL = [
    'echo "$S"',
    "echo $S",
    'echo -e "$S"',
    """sh -c 'echo "$S"; echo $S; export -p; set -x; : "$S"'""",
    'set -x; : "$S"; : $S; A=$S; : "--token=$S"; [[ $S == "$S" ]]',
    'LC_ALL=C; set -x; : "$S"; : $S; printf "%q\\n" "$S"',
    'printf "%q\\n" "$S" "x $S"; echo "${S@Q}"; declare -p S',
    """printf '%s\\n' "$S" | sed 's/$/\\r/'""",
]
PYTHON = """
import html, json, logging, os, shlex, urllib.parse as url
s = os.environ["S"]
print({"S": s}, [s + "'"], [s + "'\\""], ascii(s), s.encode(), repr(ValueError(repr(s))))
print(json.dumps(s), json.dumps(s, ensure_ascii=False), json.dumps(str([s])), [json.dumps(s)])
print(shlex.join(["login", s]), [shlex.quote(s)], html.escape(s), html.escape(s, quote=False))
print(url.quote(s), url.quote(s, safe=""), url.urlencode({"token": s}))
"""


def masked(secret, *pieces):
    redactor = Redactor([os.fsencode(secret)])
    return b"".join(map(redactor.feed, pieces)) + redactor.finish()


def printed(secret, *command):
    environment = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", "S": secret}
    return subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT)


@pytest.mark.parametrize("secret", SECRETS, ids=range(len(SECRETS)))
def test_what_shells_and_python_print_of_a_secret_is_masked(secret):
    commands = [*(("bash", "-c", line) for line in SHELL), (sys.executable, "-Ic", PYTHON)]
    for command in commands:
        output = printed(secret, *command)
        shown = masked(secret, output)
        assert b"Z" in output
        assert b"Z" not in shown, (command, shown)
        assert masked(secret, *(bytes([byte]) for byte in output)) == shown


@pytest.mark.parametrize("user", ["", "a:", "ab:", "abc:"])
def test_a_secret_in_a_basic_authorization_header_is_masked(user):
    secret = "hf_" + "0123456789" * 4
    shown = masked(secret, printed(secret, "bash", "-c", f'printf "{user}$S" | base64'))
    assert len(shown.replace(b"***", b"").strip()) <= 10


def test_a_line_or_a_long_token_of_a_secret_is_masked_alone():
    secret = json.dumps({"type": "account", "key": "AAAABBBBCCCCDDDD\nEEEEFFFFGGGGHHHH\n"})
    assert masked(secret, json.loads(secret)["key"].encode()) == b"***\n***\n"
    assert masked("first line\nsecond line", b"[a] first line\n[a] second line\n") == (
        b"[a] ***\n[a] ***\n"
    )


def test_short_and_ordinary_parts_of_a_secret_are_left_in_the_log():
    line = b'{\n "type": 1}, a horse in training\n'
    assert masked('{\n "type": "correct horse training staple"\n}', line) == line


def test_a_line_that_starts_no_secret_is_not_held_back():
    assert Redactor(map(os.fsencode, SECRETS)).feed(b"step 1\n") == b"step 1\n"


def test_secrets_that_overlap_are_both_masked():
    redactor = Redactor([b"abcdef", b"defghi"])
    assert redactor.feed(b"<abcdefghi>") == b"<***>"


@given(st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=12))
def test_any_text_is_masked_in_a_repr(middle):
    secret = f"Z{middle}Z"
    assert b"Z" not in masked(secret, repr([secret, secret.encode(), json.dumps(secret)]).encode())


def test_metrics_and_previews_mask_the_same_forms(tmp_path):
    secret = SECRETS[0]
    (tmp_path / "metrics.json").write_text(json.dumps({"args": [str({"token": secret + '"'})]}))
    assert "Z" not in str(read_metrics(tmp_path, ["metrics.json"], [secret]))
    report = report_of({"notes": [repr(KeyError(secret))]})
    assert "Z" not in redacted(report, {"HF_TOKEN": secret}, []).model_dump_json()
