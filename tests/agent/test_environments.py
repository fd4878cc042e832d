"""conda, uv and `env` in a job, with the real programs."""

import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from gpufleet.agent.job import variables
from gpufleet.agent.job.environment import node_environment, with_job_python
from gpufleet.agent.layout import JobFolder
from tests.agent.standing_node import node
from tests.agent.test_containers import IMAGE, tiny_image
from tests.support.manual import example
from tests.testcloud.setup import conda

__all__ = ["node", "tiny_image"]

WHERE = "import sys, tiny; print(tiny.VERSION, sys.prefix)"


@pytest.fixture
def user_home(tmp_path, monkeypatch):
    """A user with no conda and no uv settings, whose tools reach no index."""
    for name in [name for name in os.environ if name.startswith(("CONDA", "MAMBA", "UV_"))]:
        monkeypatch.delenv(name)
    (home := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CONDARC", os.devnull)
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("CONDA_NUMBER_CHANNEL_NOTICES", "0")
    monkeypatch.setenv("CONDA_ADD_PIP_AS_PYTHON_DEPENDENCY", "false")
    monkeypatch.setenv("CONDA_PKGS_DIRS", str(home / "packages"))
    monkeypatch.setenv("CONDA_ENVS_PATH", str(home / "envs"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_FIND_LINKS", "wheels")
    return home


def conda_package(channel):
    """Makes a channel whose one package, `python`, only says where it is installed."""
    index = {"name": "python", "version": "3.12", "build": "0", "build_number": 0, "depends": []}
    files = {
        "bin/python": '#!/bin/sh\necho "python of ${0%/bin/*}"\n',
        "info/files": "bin/python\n",
        "info/index.json": json.dumps(index | {"subdir": "noarch"}),
    }
    (channel / "noarch").mkdir(parents=True)
    with tarfile.open(package := channel / "noarch/python-3.12-0.tar.bz2", "w:bz2") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    data = package.read_bytes()
    record = index | {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (channel / "noarch/repodata.json").write_text(json.dumps({"packages": {package.name: record}}))
    return channel.as_uri()


@pytest.mark.slow
def test_the_conda_recipe_works_where_conda_is_only_in_its_usual_folder(node, user_home):
    (user_home / "miniforge3").symlink_to(conda())
    channel = conda_package(user_home / "channel")
    needs = f"channels: [{channel}, nodefaults]\ndependencies: [python]\n"
    node.write({"environment.yml": needs, "train.py": ""})
    job = YAML(typ="safe").load(example("yaml", "conda env update"))

    assert node.run(**job)[-1] == f"python of {user_home}/envs/train"
    node.write({"train.py": "edited"})
    assert node.run(**job)[0].startswith("gpufleet: setup is skipped")


@pytest.mark.slow
@pytest.mark.parametrize(
    "activate",
    [
        "conda activate",
        'eval "$(conda shell.bash hook)"; conda activate',
        '. "$(conda info --base)/etc/profile.d/conda.sh"; conda activate',
        "source activate",
        "micromamba activate",
    ],
)
def test_an_activated_environment_goes_before_the_jobs_own(node, user_home, monkeypatch, activate):
    login = f". {conda()}/etc/profile.d/conda.sh; conda activate base; env -0"
    for entry in subprocess.check_output(["bash", "-ec", login], text=True).split("\0")[:-1]:
        monkeypatch.setenv(*entry.split("=", 1))
    for name in ("conda-meta/history", "bin/python"):
        (user_home / "env" / name).parent.mkdir(parents=True)
        (user_home / "env" / name).touch(0o755)
    script = f"{activate} ~/env; command -v python"
    node.write({"nested.sh": f"set -e\n{script}"})

    lines = node.run(setup=script, run="bash nested.sh; command -v python")

    assert lines == [f"{user_home}/env/bin/python"] * 2 + [f"{node.work.parent}/python/bin/python"]


@pytest.mark.slow
def test_the_users_own_startup_file_is_read_and_no_tool_is_made_up(node, user_home):
    node.write({"startup": "greet() { echo hello; }"})
    run = "greet; bash -uxc greet 2>&1; PATH=/usr/bin bash -c '! command -v micromamba'"

    lines = node.run(run=run, env={"BASH_ENV": "startup"})

    assert [line for line in lines if "hello" in line] == ["hello", "+ echo hello", "hello"]
    assert not any("conda" in line for line in lines)


@pytest.mark.slow
def test_the_uv_recipe_works(node, user_home):
    node.write_wheel("tiny", "1.0")
    project = '[project]\nname = "p"\nversion = "0"\nrequires-python = ">=3.10"\n'
    node.write({"pyproject.toml": project + 'dependencies = ["tiny"]\n', "train.py": WHERE})
    subprocess.run(["uv", "lock", "-q"], cwd=node.code, check=True)
    job = YAML(typ="safe").load(example("yaml", "uv sync"))

    lines = node.run(**job)

    assert lines[-1] == f"1.0 {node.work}/.venv"
    assert not any("warning" in line for line in lines)
    node.write({"train.py": f"{WHERE}; print('edited')"})
    again = node.run(**job)
    assert (again[0][:26], again[-1]) == ("gpufleet: setup is skipped", "edited")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "activate", "prefix"),
    [
        ("uv venv -q && uv pip install -q tiny", "source .venv/bin/activate", "work/.venv"),
        ("uv pip install -q tiny", "true", "python"),
    ],
)
def test_uv_installs_where_it_would_in_a_shell(
    node, user_home, monkeypatch, setup, activate, prefix
):
    subprocess.run(["uv", "venv", "-q", user_home / "own"], check=True)
    monkeypatch.setenv("VIRTUAL_ENV", str(user_home / "own"))
    node.write_wheel("tiny", "1.0")

    lines = node.run(setup=setup, run=f"{activate}; python -c '{WHERE}'")

    assert lines == [f"1.0 {node.work.parent / prefix}"]


@pytest.mark.slow
def test_a_program_that_setup_installs_for_the_user_is_found(node, user_home):
    node.write({"tool": "echo found"})

    assert node.run(setup="install -D tool ~/.local/bin/tool", run="tool") == ["found"]


@pytest.mark.slow
@pytest.mark.parametrize("in_a_container", [False, True])
def test_search_paths_are_extended_and_other_values_are_text(
    node, request, monkeypatch, in_a_container
):
    if in_a_container:
        request.getfixturevalue("tiny_image")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setenv("MY_FLAGS", "-node")
    monkeypatch.setenv("KEY_PATH", "$ecret")
    env = {
        "PATH": "$TOOLS/bin:$PATH",
        "LD_LIBRARY_PATH": "$PWD/lib:${LD_LIBRARY_PATH}",
        "MY_FLAGS": "-job $MY_FLAGS",
        "TOOLS": "/opt/my tools",
        "PRICE": "$5 or $HOME",
    }
    run = (
        'echo "$LD_LIBRARY_PATH|$MY_FLAGS|$PRICE|${#KEY_PATH}"; echo "$PATH"; cat /dev/null\n'
        "command -v gpufleet-commit"
    )
    image = {"image": IMAGE} if in_a_container else {}

    values, path, commit = node.run(run=run, env=env, secrets=["KEY_PATH"], **image)

    assert values == f"{node.work}/lib|-job {'' if in_a_container else '-node'}|$5 or $HOME|6"
    assert path.split(":")[:2] == [str(Path(commit).parent), "/opt/my tools/bin"]
    assert (str(node.work.parent / "python/bin") in path.split(":")) != in_a_container


@pytest.mark.slow
def test_conda_activates_in_a_container(tiny_image, node):
    # The image has no Python for a real conda, so this stands for its shell script.
    node.write({"c/etc/profile.d/conda.sh": 'conda() { echo "$1s $2"; }', "c/bin/conda": ""})
    (node.code / "c/bin/conda").chmod(0o755)
    scripts = {step: f"conda activate in-{step}" for step in ("setup", "run")}

    lines = node.run(image=IMAGE, env={"PATH": "$PWD/c/bin:$PATH"}, **scripts)

    assert lines == ["activates in-setup", "activates in-run"]


@pytest.mark.slow
def test_a_gpu_images_cuda_libraries_do_not_come_before_a_wheels_own(user_home):
    kept = ["/opt/amazon/efa/lib", "/usr/local/cuda-12.4/efa/lib", "/usr/local/cuda/compat"]
    toolkit = ["/usr/local/cuda/lib64", "/usr/local/cuda-12.8/targets/x86_64-linux/lib/", ""]
    path = ":".join([*toolkit, *kept, "/usr/local/cuda"])
    (user_home / ".profile").write_text(f"export LD_LIBRARY_PATH={path} CUDA_HOME=/usr/local/cuda")

    environment = node_environment(login=True)

    assert environment["LD_LIBRARY_PATH"] == ":".join(kept)
    assert environment["CUDA_HOME"] == "/usr/local/cuda"


def test_a_layer_that_was_made_without_the_hooks_gets_them(tmp_path):
    (tmp_path / "hooks/gpufleet_job").mkdir(parents=True)
    (tmp_path / "hooks/gpufleet_job/__init__.py").touch()
    (tmp_path / "hooks/gpufleet_job/startup.py").write_text("print('hooked')")
    job, node = JobFolder(tmp_path / "job"), {"PATH": os.defpath}
    with_job_python(job, node)
    next(job.python.glob("lib/*/site-packages/*gpufleet.pth")).unlink()

    environment = with_job_python(job, node) | {"PYTHONPATH": "src"}

    for hooks, printed in [("", b""), (str(tmp_path / "hooks"), b"hooked\n")]:
        given = environment | {"GPUFLEET_PYTHON_HOOKS": hooks}
        assert subprocess.check_output(["python", "-c", ""], env=given, cwd=tmp_path) == printed


def expand(name, value):
    if not variables.is_expanded(name, value):
        return value
    script = f'set -u; UNSET=; {variables.export_expanded(name, value)}; printf %s "${name}"'
    known = {"HOME": "/home/me", "A_PATH": "/a:/b", "SET": "a $b *", "FLAGS": "-g"}
    return subprocess.check_output(["bash", "-c", script], env=known).decode()


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("A_PATH", "~/bin:$A_PATH:${SET}/x", "/home/me/bin:/a:/b:a $b */x"),
        ("A_PATH", "$UNSET:/x:${UNSET}:/y:$UNSET", "/x:/y"),
        ("A_PATH", "/x${A_PATH:+:$A_PATH}${UNSET:+:$UNSET}", "/x:/a:/b"),
        ("A_PATH", "${UNSET:-/usr/it's}/lib:$A_PATH:", "/usr/it's/lib:/a:/b:"),
        ("A_PATH", r"\$ORIGIN/lib:`id`:$(id):$A_PATH", "$ORIGIN/lib:`id`:$(id):/a:/b"),
        ("FLAGS", '$FLAGS -D"a::b" $SET', '-g -D"a::b" a $b *'),
        ("FLAGS", "$FLAGS_TOO $HOME", "$FLAGS_TOO $HOME"),
        ("DATA_PATH", "s3://bucket/$5", "s3://bucket/$5"),
    ],
)
def test_how_a_value_is_expanded(name, value, expected):
    assert expand(name, value) == expected


@given(st.text("ab :'\"`\\!*(){}#;\n-é", max_size=12))
def test_text_around_a_reference_stays_as_it_is(text):
    assert expand("FLAGS", f"${{FLAGS}}{text}") == f"-g{text}"
