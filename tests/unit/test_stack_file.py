from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.errors import BadInput
from gpufleet.files import write_atomically
from gpufleet.fleet.recording import write_placement
from gpufleet.spec.document import InvalidFile, parse_document
from gpufleet.spec.stack_edit import with_placement, with_settings
from gpufleet.spec.stack_file import read_stack_file
from tests.support.workspace import REPOSITORY

PATH = Path("Pulumi.train.yaml")
PLACE = {"cloud": "aws", "zone": "use2-az2", "usd_per_hour": 9.5, "zones": ["use2-az1", "use2-az2"]}


def test_only_the_values_that_change_are_touched():
    before = """\
# top
config:
  gpufleet:placement:   # by select
    cloud: "aws"        # quoted by hand
    # why this zone
    zone: use2-az1      # was cheapest
    gpu: A100:8
    usd_per_hour: 9.83
    zones:
      - use2-az1

  # about the fleet
  gpufleet:fleet: {nodes:   2}
"""
    after = """\
# top
config:
  gpufleet:placement:   # by select
    cloud: "aws"        # quoted by hand
    # why this zone
    zone: use2-az2      # was cheapest
    usd_per_hour: 9.5
    zones: [use2-az1, use2-az2]
    priced_at: "2026-12-01"

  # about the fleet
  gpufleet:fleet: {nodes:   2}
"""
    new = PLACE | {"priced_at": "2026-12-01"}
    assert with_placement(before, PATH, new) == after
    assert with_placement(before.replace("\n", "\r\n"), PATH, new) == after.replace("\n", "\r\n")
    assert with_placement(after, PATH, new) == after


def test_a_new_placement_goes_below_the_fleets_own_comments():
    before = "config:\n  gpufleet:fleet:\n    nodes: 2\n    # also disk_gib\n\n# the end\n"
    assert with_placement(before, PATH, {"cloud": "aws"}) == (
        "config:\n  gpufleet:fleet:\n    nodes: 2\n    # also disk_gib\n"
        "  gpufleet:placement:\n    cloud: aws\n\n# the end\n"
    )


LAYOUTS = [
    "config:\n  gpufleet:fleet:\n    nodes: 2 # kept",
    "config:\n  gpufleet:fleet:\n  gpufleet:placement: # kept\nother: 1\n",
    "config:\n  gpufleet:placement: {cloud: gcp} # kept\n  gpufleet:fleet: {}\n",
    "config:\n  gpufleet:placement: null # kept\n  gpufleet:fleet: {}\n",
    "config:\n  gpufleet:placement:\n    gone: 1\n  # kept\n  gpufleet:fleet: {}\n",
    "config:\n  gpufleet:fleet:\n    regions:\n    - us-*  # kept\n",
    "config:\n  gpufleet:fleet: {}  # kept\n  x:note: |\n    two\n    lines\n\nlast: 1\n",
    '{"config": {"gpufleet:fleet": {"nodes": 2}}} # kept\n',
    "# kept: naïve 🚀\nconfig:\n    gpufleet:fleet: &fleet\n        nodes: 2\n...\n",
]
values = st.one_of(
    st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Zl", "Zp", "Cn"]), min_size=1),
    st.sampled_from(["no", "null", "012", "1e3", "a: b", "a #b", "T4:1", "ssh-ed25519 AA+/="]),
)


@given(
    st.sampled_from(LAYOUTS),
    st.sampled_from(["\n", "\r\n"]),
    st.lists(
        st.dictionaries(st.sampled_from(["cloud", "zone", "owner"]), values, min_size=1),
        min_size=1,
        max_size=3,
    ),
)
def test_any_layout_takes_any_series_of_placements(layout, newline, placements):
    text = layout.replace("\n", newline)
    original = parse_document(text, PATH).data
    for placement in placements:
        text = with_settings(with_placement(text, PATH, placement), PATH, {"salt": "v1:a=:b/+"})
        config = original["config"] | {"gpufleet:placement": placement}
        assert parse_document(text, PATH).data == original | {"config": config, "salt": "v1:a=:b/+"}
        assert "# kept" in text


PLACED = """\
# Zoë pays 5 €
config:
  gpufleet:placement:
    cloud: local
    region: sim-east
    zone: sim-east-a  # déjà vu
    machine: small
    market: spot
    usd_per_hour: 0.5
    image: old
  gpufleet:fleet:
    nodes: 2
    # à la carte
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [
        ("\ufeff", "utf-16-le"),
        ("\ufeff", "utf-16-be"),
        ("", "utf-16-le"),
        ("", "utf-16-be"),
        ("", "cp1252"),
    ],
)
def test_a_file_in_another_encoding_is_saved_as_utf_8(tmp_path, bom, encoding, newline):
    def saved(settings=None, **changes):
        (path := tmp_path / PATH).write_bytes(
            (bom + PLACED).replace("\n", newline).encode(encoding)
        )
        file = read_stack_file(path)
        write_placement(file, file.placement.model_copy(update=changes), settings)
        return path.read_bytes()

    assert saved() == PLACED.replace("\n", newline).encode()
    edited = PLACED.replace("east-a", "east-b").replace("image: old", "owner: Zoë") + "salt: x\n"
    assert saved({"salt": "x"}, zone="sim-east-b", image=None, owner="Zoë") == (
        edited.replace("\n", newline).encode()
    )


@pytest.mark.parametrize(
    "data",
    [b"a: \0b\n", b"\0" * 64, PLACED.encode() + b"\0" * 4000, PLACED.encode("utf-32-le")],
    ids=["stray", "blank", "torn", "utf-32"],
)
def test_zeros_alone_do_not_make_a_file_utf_16(tmp_path, data):
    (path := tmp_path / PATH).write_bytes(data + b" " * (len(data) % 2))
    with pytest.raises(BadInput, match="save it as UTF-8"):
        read_stack_file(path)


def test_misplaced_keys_are_explained(tmp_path):
    path = tmp_path / PATH
    path.write_text("config:\n  aws:region: x\n  gpufleet:feet: {}\n  nodes: 2\n")
    with pytest.raises(InvalidFile) as raised:
        read_stack_file(path)
    assert str(raised.value).splitlines() == [
        f'{path}:1: the file needs "config" with "gpufleet:fleet" under it',
        f'{path}:3: unknown key "gpufleet:feet"; did you mean "gpufleet:fleet"?',
        f'{path}:4: "nodes" must be indented under "gpufleet:fleet"',
    ]


def test_select_may_replace_a_damaged_placement(tmp_path):
    path = tmp_path / PATH
    path.write_text("config:\n  gpufleet:fleet:\n  gpufleet:placement: {cloud: aws}\n")
    assert read_stack_file(path, drop_bad_placement=True).placement is None
    with pytest.raises(InvalidFile, match='needs "region"'):
        read_stack_file(path)


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("stacks/Pulumi.*.yaml")), ids=str)
def test_the_examples_are_valid_and_bounded(path):
    fleet = read_stack_file(path).fleet
    assert fleet.clouds == ("local",) or (fleet.max_lifetime and fleet.max_usd_per_hour)


def test_a_failed_write_leaves_the_old_file_and_a_good_one_keeps_link_and_mode(
    tmp_path, monkeypatch
):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)

    def full_disk(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full_disk)
        with pytest.raises(OSError, match="No space"):
            write_atomically(link, b"new")
    assert (real.read_text(), sorted(tmp_path.iterdir())) == ("old", [link, real])

    write_atomically(link, b"new")
    assert (real.read_text(), real.stat().st_mode & 0o777, link.is_symlink()) == (
        "new",
        0o640,
        True,
    )
