"""Real files of weights, of about 100 MB, of which a tenth are trained."""

import pytest

from tests.checkpoint.support import in_memory

pytestmark = pytest.mark.slow


def with_torch(weights, note, path):
    import torch

    torch.save({"note": note, "weights": weights}, path)


def with_safetensors(weights, note, path):
    from safetensors.torch import save_file

    save_file(weights, path, metadata={"note": note})


@pytest.mark.parametrize("write", [with_torch, with_safetensors])
@in_memory
def test_frozen_weights_are_not_sent_again_though_the_header_grows(repo, tree, write):
    import torch

    random = torch.Generator().manual_seed(0)
    weights = {f"layer.{n:03}": torch.rand(512, 512, generator=random) for n in range(100)}
    folder, sizes, shares = tree(), set(), []
    for step, note in enumerate(["", "", "a longer header" * 41]):
        for name in list(weights)[5::10]:
            weights[name] += 0.01
        write(weights, note, folder / "model")
        saved = repo.save(folder, step, keep=1)
        sizes.add(saved.bytes)
        shares.append(saved.uploaded_bytes / saved.bytes)
    assert len(sizes) == 2
    assert shares[0] == 1
    assert all(0.09 < share <= 0.15 for share in shares[1:]), shares
