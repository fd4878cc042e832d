"""The trainers on two local nodes that share a GPU: preempted, each gives the calm result."""

import json

import pytest

from tests.support.manual import example
from tests.trainers.storm import SCRIPTS, Storm
from tests.trainers.test_local_nodes import RESUMED, STORM

pytestmark = pytest.mark.slow

# Dropout draws from the GPU's generator, so the results agree only if its state is put back.
ON_THE_GPU = {
    "CUDA_VISIBLE_DEVICES": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_DEBUG": "VERSION",
}


def results_of(storm):
    assert "NCCL version" in storm.run_undisturbed().stderr
    assert storm.run_with(STORM) == RESUMED
    return json.loads(storm.same("0/result.json"))


def trainer(workspace, recipe, script, **options):
    script, env = (SCRIPTS / script).read_text(), {"OPTIONS": json.dumps(options)}
    return Storm(workspace, recipe, script, env=ON_THE_GPU | env, outputs=["result.json"])


def test_hugging_face(workspace):
    options = {"use_cpu": False, "bf16": True, "max_steps": 40, "save_steps": 10}
    options |= {"logging_steps": 1}
    recipe = example("yaml", "trainer: huggingface")

    ((history, _),) = results_of(trainer(workspace, recipe, "hf_small.py", **options))

    assert history[-1]["step"] == 40


def test_lightning(workspace):
    options = {"accelerator": "gpu", "precision": "bf16-mixed", "rows": 160, "max_epochs": 4}
    recipe = example("yaml", "trainer: lightning")

    result = results_of(trainer(workspace, recipe, "lightning_small.py", **options))

    assert result["processes"] == 2


def test_fsdp(workspace):
    recipe = "engine: torchrun\nrun: python train.py fsdp\noutputs: [result.json, losses.txt]"
    script, env = (SCRIPTS / "sharded.py").read_text(), ON_THE_GPU | {"DEVICE": "cuda"}

    _, losses = results_of(Storm(workspace, recipe, script, env=env))

    assert len(losses.splitlines()) == 40
