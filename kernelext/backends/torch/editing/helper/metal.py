"""This module writes a Metal kernel's own cell, and the lines that launch it."""

import hashlib
import re
import textwrap

from kernelext.backends.torch.editing.helper.call import Call, written

_NAME = re.compile(r"\bgenerated_kernel\w*")
_DULL = re.compile("inductor_|convert_element_type|full|iota")  # which would only lengthen a name
_DRAW = """\
// The next cell gets the same random numbers from this.
kernel void {name}_{kind}(
    device float* out, constant long* seed, uint i [[thread_position_in_grid]]
) {{
    out[i] = c10::metal::{kind}(seed[0], i);
}}"""


class Metal:
    magic = "%%metal"
    device = '"mps" if torch.backends.mps.is_available() else "cpu"'
    imports = ("torch",)
    parameters = "kernel"
    hint = (
        "To see what an edit changes, run the cell above as `%%metal -o before`, then edited as "
        "`%%metal -o after`, and then `%irdiff before after`."
    )
    draw = "{name}_{kind}(out, seed.reshape(1))"

    def __init__(self, call: Call) -> None:
        self._call = call
        # Each graph numbers its kernels from 0, so their own names would replace each other.
        digest = hashlib.sha256(call.kernel.text.encode()).hexdigest()[:4]
        words = [op.strip("_").replace(" ", "_") for op in call.kernel.ops if not _DULL.match(op)]
        self.name = "_".join(["fused", *words[:3], digest])

    def source(self) -> str:
        return _NAME.sub(self.name, self._call.kernel.text).strip()

    def unedited(self) -> str:
        text = _NAME.sub(f"{self.name}_unedited", self._call.kernel.text)
        body = textwrap.dedent(re.sub(r"(?m)^\s*#include.*\n", "", text)).strip()
        # A kernel with many buffers takes them in a struct, which the first one has defined.
        body = re.sub(r"(?ms)^struct .*?^};\n", "", body)
        return f"// The next cell compares with this copy, so leave it as it is.\n{body}"

    def random(self, kind: str) -> str:
        return _DRAW.format(name=self.name, kind=kind)

    def launch(self) -> list[str]:
        options = (f"{name}={written(value)}" for name, value in self._call.options.items())
        return [f"kernel({', '.join([*map(written, self._call.arguments), *options])})"]
