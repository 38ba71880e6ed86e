import textwrap

import pytest


@pytest.fixture
def kernel(torch_nb):
    """Define `k` under `%%triton`. The first line of its body is line 4 of the cell."""
    torch_nb("from torch.testing import assert_close")

    def define(parameters, body, below="", flags=""):
        body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
        below = textwrap.dedent(below)
        return torch_nb.typed(
            f"%%triton {flags}\n@triton.jit\ndef k({parameters}):\n{body}\n{below}"
        )

    return define
