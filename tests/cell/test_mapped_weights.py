"""Weights that are mapped from a file, as `from_pretrained` leaves them, need no copy."""

import sys

import pytest
import torch
from IPython.core.error import UsageError

from kernelext.cell import snapshot

COUNT = 50_001  # so that its bytes are no multiple of eight
# No version counter and no operator sees the second and third of these.
WRITES = "%%trace --eager\nweights.add_(1)\nweights.numpy()[[0, -1]] = -5\nweights.data.mul_(2)"


@pytest.fixture
def path(torch_nb, tmp_path):
    path = torch_nb.names["path"] = tmp_path / "my weights.pt"
    torch.save(torch.arange(COUNT, dtype=torch.float32), path)
    torch_nb("weights = torch.load(path, mmap=True)")
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_they_take_no_memory_until_they_are_trained(torch_nb, path, monkeypatch):
    monkeypatch.setattr(snapshot.psutil, "virtual_memory", lambda: type("", (), {"available": 99}))
    saved = path.read_bytes()
    torch_nb(WRITES)
    assert torch_nb["weights"].tolist() == list(range(COUNT))
    assert path.read_bytes() == saved
    torch_nb("weights[-1] = 7")
    with pytest.raises(UsageError, match="Nothing was changed"):
        torch_nb(WRITES)


@pytest.mark.parametrize(
    "earlier",
    [
        "weights[-1] = 7",
        "path.unlink()",
        "path.unlink(); torch.save(torch.ones(len(weights)), path)",
        "weights = torch.from_file(str(path), shared=True, size=len(weights), dtype=torch.int32)",
    ],
)
def test_they_are_put_back_whatever_the_file_holds(torch_nb, path, earlier):
    torch_nb(earlier)
    before = torch_nb["weights"].clone()
    torch_nb(WRITES)
    assert torch.equal(torch_nb["weights"], before)
