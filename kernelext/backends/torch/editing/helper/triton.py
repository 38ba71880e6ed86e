"""This module writes a Triton kernel's own cell, and the lines that launch it."""

import ast
import re
from typing import Any

from kernelext.backends.torch import hooks
from kernelext.backends.torch.editing.helper.call import Buffer, Call, written
from kernelext.backends.torch.triton import source
from kernelext.support.errors import Unavailable
from kernelext.targets.table import Target

# By Inductor's kind of grid: for each axis, a size and the block that divides it.
_X, _Y = ("xnumel", "XBLOCK"), ("ynumel", "YBLOCK")
_GRIDS = {
    "Grid1D": [_X],
    "Grid2D": [_X, _Y],
    "Grid2DWithYZOverflow": [_X, _Y],
    "Grid3D": [_X, _Y, ("znumel", "ZBLOCK")],
    "MixOrderReductionGrid": [("xnumel", "RSPLIT_SIZE")],
    "SplitScanGrid": [("r0_numel", "R0_BLOCK"), ("xnumel", "")],
}
_MOST_ALONG_Y = 65_535
_DRAW = """\
# The next cell gets the same random numbers from this.
@triton.jit
def {name}_{kind}(out, seed, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, {function}(tl.load(seed), index{block}), index < count)"""


class Triton:
    magic = "%%triton"
    device = '"cuda" if torch.cuda.is_available() else "cpu"'
    imports = ("torch", "triton")
    parameters = "kernel, **settings"
    draw = "{name}_{kind}[(triton.cdiv(out.numel(), 1024),)](out, seed, out.numel(), 1024)"

    def __init__(self, call: Call, target: Target) -> None:
        self._call, self.name, self._text = call, call.kernel.name, call.kernel.text
        self.hint = (
            f"To see what an edit changes, put `%%kernels -t {target.name} -o before` above this, "
            "and `-o after` once you have edited. Then run `%irdiff before after`."
        )
        self._tree = ast.parse(self._text)
        self._functions = [n for n in self._tree.body if isinstance(n, ast.FunctionDef)]
        self._tuner = tuner = source.autotuner(self._text)
        signature = tuner.triton_meta["signature"]
        if any("tensordesc" in str(kind) or "nvTma" in str(kind) for kind in signature.values()):
            raise Unavailable("It takes tensor descriptors that Inductor's wrapper makes.")
        extra = tuner.inductor_meta.get("extra_launcher_args", [])
        self._arguments = call.arguments[: len(call.arguments) - len(extra)]
        given = [*zip(signature, self._arguments, strict=False)]
        given += zip(reversed(extra), reversed(call.arguments), strict=False)
        self._given = dict(given)
        self._grid, self._configs = self._grid_and_configs()

    def source(self) -> str:
        code = self._definitions()
        used = set(re.findall(r"\w+(?=\.)", code))
        imports = []
        for node in self._tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                node.names = [each for each in node.names if (each.asname or each.name) in used]
                imports += [ast.unparse(node)] if node.names else []
        return "\n".join(dict.fromkeys(imports)) + f"\n\n\n{code}"

    def unedited(self) -> str:
        names = "|".join(function.name for function in self._functions)
        code = re.sub(rf"\b({names})\b", r"\1_unedited", self._definitions())
        return f"# The next cell compares with this copy, so leave it as it is.\n{code}"

    def random(self, kind: str) -> str:
        function = re.search(rf"[\w.]+\.{kind}(4x)?(?=\()", self._text)
        assert function
        block = ", BLOCK" * bool(function[1])
        return _DRAW.format(name=self.name, kind=kind, function=function[0], block=block)

    def launch(self) -> list[str]:
        arguments = ", ".join(map(written, self._arguments))
        return [f"grid = {self._grid}", f"kernel[grid]({arguments}, **settings)"]

    def _definitions(self) -> str:
        """Return the kernel and its helper functions, with Triton's own decorators."""
        lines, found = self._text.split("\n"), []
        for function in self._functions:
            decorators = [ast.unparse(each) for each in function.decorator_list]
            plain = [f"@{each}" for each in decorators if each.startswith("triton.")]
            tuned = [self._autotune()] if function.name == self.name else []
            body = lines[function.lineno - 1 : function.end_lineno]
            found.append("\n".join([*tuned, *plain, *body]))
        return "\n\n\n".join(found)

    def _autotune(self) -> str:
        lines = ["@triton.autotune(", "    configs=["]
        for config in self._configs:
            values = {k: v for k, v in config.kwargs.items() if k in self._tuner.fn.arg_names}
            options = f"num_warps={config.num_warps}, num_stages={config.num_stages}"
            lines.append(f"        triton.Config({values}, {options}),".replace("'", '"'))
        lines += ["    ],", "    key=[],"]
        # The autotuner launches each candidate many times.
        updated = self._tuner.inductor_meta.get("mutated_arg_names", [])
        zeroed = [k for k, v in self._given.items() if isinstance(v, Buffer) and v.is_zeroed]
        if restored := list(dict.fromkeys([*updated, *zeroed])):
            lines.append(f"    restore_value={restored},".replace("'", '"'))
        return "\n".join([*lines, ")"])

    def _grid_and_configs(self) -> tuple[str, list[Any]]:
        meta, configs = self._tuner.inductor_meta, self._tuner.configs
        sizes = {name: value for name, value in self._given.items() if type(value) is int}
        axes = _GRIDS.get(meta["grid_type"], [])
        is_long = "Overflow" in meta["grid_type"] and sizes["ynumel"] > _MOST_ALONG_Y
        if axes and not is_long and all(size in sizes for size, _ in axes):
            counts = [
                f'triton.cdiv({sizes[size]}, meta["{block}"])'
                if block in configs[0].kwargs
                else str(sizes[size])
                for size, block in axes
            ]
            return f"lambda meta: ({', '.join(counts)}{',' * (len(counts) == 1)})", configs
        # Any other grid is written as numbers, which are right only for the first candidate.
        first = configs[0]
        grid = hooks.GridExpr.from_meta(meta, first).eval_slow(sizes | first.kwargs)
        return f"{tuple(grid)}  # It must change if you change a block size.", [first]
