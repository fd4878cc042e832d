import csv
import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.ray_config.expressions import evaluate
from gpufleet.ray_config.header import read_header
from gpufleet.ray_config.settings import parse_value
from tests.ray_config.support import HEADER, parsed, printed, refusal
from tests.support.manual import example

SCRIPT = Path(__file__).parents[2] / "scripts" / "record_ray_settings.py"


def test_a_header_gives_types_defaults_and_the_variables_behind_them():
    found = parsed("settings", "--header", HEADER, "--json")
    assert {s["name"]: (s["type"], s["default"], *s["variables"]) for s in found} == {
        "num_heartbeats_timeout": ("int64", 30),
        "cookie": ("int64", 0x5241590000000000),
        "keep_ms": ("uint64", 300_000),
        "spill_bytes": ("int64", 3 << 30),
        "buffer_bytes": ("int32", 1 << 30),
        "retries": ("uint32", 2**32 - 1),
        "free_bytes": ("int64", -1),
        "threshold": ("float", 0.95),
        "url": ("string", 'http://a/b, (c "d"'),
        "modules": ("list", []),
        "on_unless_off": ("bool", True, "RAY_ON"),
        "wait_s": ("uint32", 10, "RAY_SLOW"),
        "spread": ("float", 0.5, "RAY_SPREAD"),
        "period_ms": ("int64", 1000, "RAY_PERIOD_MS"),
        "handlers": ("int64", 1000),
        "threads": ("uint32", None),
        "forks": ("bool", None),
    }


def test_the_table_says_what_is_unknown_and_why():
    lines = {" ".join(line.split()) for line in printed("settings", "--header", HEADER).split("\n")}
    assert lines >= {
        "threads uint32 unknown: std::max(1U, std::thread::hardware_concurrency() / 4U)",
        "forks bool unknown: false or true",
        "wait_s uint32 10 (with no RAY_SLOW)",
    }


def test_a_header_saved_on_windows_reads_the_same(tmp_path):
    (copy := tmp_path / "def.h").write_text(HEADER.read_text(), "utf-16", newline="\r\n")
    assert read_header(copy).settings == read_header(HEADER).settings


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("1 + 2 * 3 - 8 / 3", 5),
        ("-7 / 2", -3),
        ("-7 % 3", -1),
        ("010 + 1'000", 1008),
        ("static_cast<int64_t>(2.9)", 2),
        ("std::min<int64_t>(4, 1 + 1)", 2),
        ("1 > 2 ? 3 : 4 > 3 ? 5 : 6", 5),
        ("false && cores()", 0),
        ("true && cores()", None),
        ("1 / 0", None),
        ("1 << 99999999999", None),
        ('"x" * 99999999999', None),
        ('__import__("os").getpid()', None),
        ("(" * 2000 + "1" + ")" * 2000, None),
    ],
    ids=lambda case: str(case)[:30],
)
def test_defaults_follow_the_rules_of_cpp_or_are_unknown(tmp_path, expression, value):
    (header := tmp_path / "def.h").write_text(f"RAY_CONFIG(int64_t, x, {expression})")
    assert read_header(header).settings["x"].default == value


_TOKENS = [*"()<>{},?:-!*/%01", "1.5", '"a"', "&&", "<<", "int", "max", "env_int", "nullptr"]


@given(st.lists(st.sampled_from(_TOKENS), max_size=8), st.sampled_from(["int32", "string", "list"]))
def test_any_expression_gives_its_type_or_nothing(tokens, kind):
    expected = {"int32": int, "string": str, "list": list}[kind]
    assert isinstance(evaluate(tokens, kind, {}), expected | None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no RAY_CONFIG"),
        ("\nRAY_CONFIG(int, a)", "def.h:2: RAY_CONFIG needs a type, a name and a default"),
        ("RAY_CONFIG(int, a, 1\nRAY_CONFIG(int, b, 2)", "def.h:1: RAY_CONFIG lacks its closing"),
    ],
)
def test_a_broken_header_is_refused_with_the_line(tmp_path, text, message):
    (header := tmp_path / "def.h").write_text(text)
    assert message in refusal("settings", "--header", header)


_ASK_RAY = """
import json, sys, ray
listed, config = json.load(sys.stdin), ray._config
config.initialize("")
own = {name: getattr(config, name)() for name in listed if hasattr(config, name)}
config.initialize(json.dumps(listed))  # aborts on an unknown name or a wrong type
print(json.dumps(own, default=bytes.decode))
"""


@pytest.mark.slow
def test_the_script_records_every_type_and_default_and_ray_accepts_them_back(
    workspace, network, tmp_path
):
    workspace.env["RAY_health_check_period_ms"] = "77"
    said = workspace.run(sys.executable, str(SCRIPT), str(tmp_path / "new.csv")).stdout
    del workspace.env["RAY_health_check_period_ms"]
    with (tmp_path / "new.csv").open() as file:
        _, *rows = csv.reader(file)
    found = {name: (kind, parse_value(kind, default)) for name, kind, default in rows}

    assert len(found) > 150
    assert said.startswith(f"Recorded {len(found)} settings")
    shipped = {s["name"]: s["type"] for s in parsed("settings", "--json")}
    assert shipped == {name: kind for name, (kind, _) in found.items()}
    expected = {
        "health_check_period_ms": ("int64", 3000),
        "gcs_rpc_server_reconnect_timeout_s": ("uint32", 60),
        "max_io_workers": ("int32", 4),
        "task_oom_retries": ("uint64", 2**64 - 1),
        "memory_usage_threshold": ("float", 0.95),
        "gcs_create_placement_group_retry_multiplier": ("double", 1.5),
        "lineage_pinning_enabled": ("bool", True),
        "gcs_storage": ("string", "memory"),
        "preload_python_modules": ("list", []),
    }
    assert {name: found[name] for name in expected} == expected
    listed = {name: default for name, (_, default) in found.items()}
    own = json.loads(workspace.run(sys.executable, "-c", _ASK_RAY, stdin=json.dumps(listed)).stdout)
    assert len(own) > 10
    assert own == {name: listed[name] for name in own}


@pytest.mark.slow
def test_the_manuals_listing_is_what_the_record_gives(workspace, network):
    command, _, shown = example("console", "gpufleet ray settings").partition("\n")

    assert workspace.run("bash", "-ec", command.removeprefix("$ ")).stdout == shown
