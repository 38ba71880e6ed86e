"""This module edits Inductor's C++ so that a fault in it raises, and doesn't end the process.

An exception that leaves an OpenMP loop aborts, and an integer division by zero is a signal.
"""

import contextlib
import re
from typing import Any

from kernelext.backends.torch import hooks

_SHARED_BLOCK = re.compile(r"( *)#pragma omp (?:for|single)\b(?:.*collapse\((\d+)\))?")
# A divisor is a variable, or a vector whose unused lanes are filled with ones.
_IN_BRACKETS = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_FILLED = rf"decltype\(tmp\d+\)::\w+(?:<\d+>)?{_IN_BRACKETS}"
_VALUE = r"(?:tmp\d+\b(?![.\[])|tmpbuf\d+\[i\])"  # the second is one lane of a vector
_DIVISOR = re.compile(rf"({_VALUE} [/%] |\bmod\({_VALUE}, )({_VALUE}|{_FILLED})")
_INTEGERS = re.compile(r"\b(u?int\d+_t|long|bool)\*|convert<u?int")
_ENTRY = re.compile(r'^extern "C".*?\)\n\{\n', re.MULTILINE | re.DOTALL)
_CHECKED = """
template <typename T> inline const T& kernelext_divisor(const T& value) {
    if constexpr (std::is_integral_v<T>) {
        TORCH_CHECK(value != 0, "ZeroDivisionError");
    } else if constexpr (kernelext_is_vector<T>::value) {
        if constexpr (std::is_integral_v<typename T::value_type>) {
            typename T::value_type lanes[T::size()];
            value.store(lanes);
            for (auto lane : lanes) kernelext_divisor(lane);
        }
    }
    return value;
}
"""
_IS_VECTOR = """
template <typename T, typename = void> struct kernelext_is_vector : std::false_type {};
template <typename T> struct kernelext_is_vector<T, std::void_t<decltype(T::size())>>
    : std::true_type {};"""
_START = "    std::atomic<bool> kernelext_failed{false};\n    std::exception_ptr kernelext_error;\n"
_TRY = "if (!kernelext_failed.load(std::memory_order_relaxed)) try {"
_CATCH = (
    "} catch (...) { if (!kernelext_failed.exchange(true)) "
    "kernelext_error = std::current_exception(); }"
)
_END = "    if (kernelext_error) std::rethrow_exception(kernelext_error);\n}"


def compiling() -> contextlib.AbstractContextManager[None]:
    """Guard each C++ kernel that is compiled in this block."""

    def load(usual: Any, compiler: Any, types: Any, source: str) -> Any:
        return usual(compiler, types, guard(source))

    return hooks.GUARDED.wrapping({"AsyncCompile.cpp_pybinding": load})


def guard(source: str) -> str:
    """Return the kernel with its checks made safe. One that can't fail is returned as it is."""
    if not (entry := _ENTRY.search(source)):
        return source
    head, signature, body = source[: entry.start()], entry[0], source[entry.end() :]
    if _INTEGERS.search(source):  # for a float, the check compiles to nothing
        body = _DIVISOR.sub(r"\1kernelext_divisor(\2)", body)
    if "kernelext_divisor" in body:
        head += _IS_VECTOR + _CHECKED
    if "#pragma omp" in body and re.search("TORCH_CHECK|kernelext_divisor", body):
        body = _START + _catching(body).rstrip().removesuffix("}") + _END
    return head + signature + body


def _catching(body: str) -> str:
    """Put what each thread does in a `try`. Inductor writes each brace on a line of its own."""
    lines = body.split("\n")
    for at, line in enumerate(lines):
        if shared := _SHARED_BLOCK.match(line):
            opening = (n for n in range(at, len(lines)) if lines[n].strip() == "{")
            first = [next(opening) for _ in range(int(shared[2] or 1))][-1]
            last = lines.index(lines[first].replace("{", "}"), first)
            lines[first], lines[last] = f"{lines[first]} {_TRY}", f"{_CATCH} {lines[last]}"
    return "\n".join(lines)
