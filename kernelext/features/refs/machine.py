"""This module runs a jaxpr, interpreting each equation on Refs and compiling those between."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from kernelext.backends.jax import hooks
from kernelext.backends.jax.groups import is_transposed, user_frames
from kernelext.backends.jax.jaxprs import bodies_of, body_of, from_equations, variables
from kernelext.backends.jax.refs import is_ref
from kernelext.backends.jax.xla.fingerprint import DERIVATIVE_RULES
from kernelext.features.refs import values
from kernelext.features.refs.tape import Site, Stop, Tape, View
from kernelext.support.errors import first_line

Rule = Callable[["Machine", Site, list[Any]], Sequence[Any]]

_MOST_COMPILED = 10**7  # turns of a `scan`, which can't be interrupted once it is compiled


@dataclass(slots=True)
class _Step:
    site: Site
    rule: Rule
    inputs: list[Any]  # variables, and the values of literals
    outputs: list[Any]
    last_uses: Sequence[Any] = ()


class Machine:
    def __init__(self, tape: Tape, rules: dict[str, Rule], device: Any) -> None:
        self.tape = tape
        self.program: Sequence[tuple[int, int]] = ()  # each Pallas grid axis's index and size
        self.platform = "cpu"  # whose branch `lax.platform_dependent` takes
        self._rules, self._device = rules, device
        self._by_rule_only = rules.keys() - {"cond", "scan"}  # a compiled `while` can't be stopped
        self._compiled: dict[Any, Any] = {}
        self._adopted: dict[int, Any] = {}
        self._answers: dict[tuple[int, bool], bool] = {}

    def adopt(self, value: Any, label: str = "ref") -> Any:
        """Return a copy of a value from outside the program. Such a Ref outlives the run."""
        if id(value) not in self._adopted:
            if isinstance(value, jax.Ref):
                copy: Any = self.tape.create(Site(None), 0, label, "notebook", value, value[...])
            elif isinstance(value, jax.Array) and len(value.devices()) > 1:
                copy = _uncommitted(value)
            else:
                copy = jax.device_put(value, self._device)
            self._adopted[id(value)] = value, copy
        return self._adopted[id(value)][1]

    def uses_refs(self, eqn: Any) -> bool:
        return self._involves(eqn, False)

    def run_cell(self, jaxpr: Any, count: int, arguments: Sequence[Any]) -> None:
        """Run the first `count` equations of the cell's jaxpr."""
        steps = self._plan(Site(None), jaxpr, count)
        self._execute(steps, dict(zip(_parameters(jaxpr), arguments, strict=True)))

    def call(self, site: Site, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        return self.run(site, closed.jaxpr, [*map(self.adopt, closed.consts), *arguments])

    def run(self, site: Site, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        """Run one of the site's bodies, given its constants and then its inputs."""
        if id(jaxpr) not in site.plans:
            steps = self._plan(site, jaxpr, len(jaxpr.eqns))
            outputs = list(map(_operand, jaxpr.outvars))
            site.plans[id(jaxpr)] = steps, _parameters(jaxpr), outputs, jaxpr
        steps, parameters, outputs, _ = site.plans[id(jaxpr)]
        self._execute(steps, env := dict(zip(parameters, arguments, strict=True)))
        return [atom if type(atom) is np.ndarray else env[atom] for atom in outputs]

    def _execute(self, steps: list[_Step], env: dict[Any, Any]) -> None:
        for step in steps:
            operands = [atom if type(atom) is np.ndarray else env[atom] for atom in step.inputs]
            try:
                results = step.rule(self, step.site, operands)
            except Stop as stop:
                stop.places = stop.places or step.site.places
                raise
            env.update(zip(step.outputs, results, strict=True))
            for variable in step.last_uses:
                del env[variable]

    def _involves(self, eqn: Any, or_rule: bool) -> bool:
        """Say whether an equation or its bodies use a Ref or, with `or_rule`, need a rule."""
        if or_rule and eqn.primitive.name in self._by_rule_only:
            return True
        if or_rule and eqn.primitive.name == "scan" and eqn.params["length"] > _MOST_COMPILED:
            return True
        if any(map(is_ref, (*eqn.invars, *eqn.outvars))):
            return True
        if (id(eqn), or_rule) not in self._answers:
            inner = (e for body in bodies_of(eqn) for e in body.eqns)
            self._answers[id(eqn), or_rule] = any(self._involves(e, or_rule) for e in inner)
        return self._answers[id(eqn), or_rule]

    def _rule(self, eqn: Any) -> Rule | None:
        if not self._involves(eqn, True):
            return None
        if body_of(eqn) is not None:
            return _call
        return self._rules.get(eqn.primitive.name, _opaque if self.uses_refs(eqn) else None)

    def _plan(self, outer: Site, jaxpr: Any, count: int) -> list[_Step]:
        last_use = {v: at for at, eqn in enumerate(jaxpr.eqns) for v in variables(eqn.invars)}
        last_use |= dict.fromkeys(variables(jaxpr.outvars), len(jaxpr.eqns))
        steps, end = [], 0
        ruled = ((self._rule(eqn), eqn) for eqn in jaxpr.eqns[:count])
        for _, group in itertools.groupby(ruled, lambda pair: pair[0] and id(pair[1])):
            rules, eqns = zip(*group, strict=True)
            end += len(eqns)
            site = self._site(outer, eqns[-1])
            if rules[0]:
                site.is_used = any(variable in last_use for variable in site.eqn.outvars)
                results = enumerate(site.eqn.outvars if site.is_used else ())
                site.dropped = frozenset(at for at, v in results if v not in last_use)
                step = _Step(site, rules[0], list(map(_operand, site.eqn.invars)), site.eqn.outvars)
                site.literals = frozenset(id(x) for x in step.inputs if type(x) is np.ndarray)
            else:
                outputs = [v for eqn in eqns for v in eqn.outvars if last_use.get(v, -1) >= end]
                inputs, rule = self.compile(eqns, outputs)
                step = _Step(site, rule, inputs, outputs)
            step.last_uses = [v for v in dict.fromkeys(variables(step.inputs)) if last_use[v] < end]
            step.last_uses += [v for v in dict.fromkeys(step.outputs) if v not in last_use]
            steps.append(step)
        return steps

    def _site(self, outer: Site, eqn: Any) -> Site:
        places = self.tape.sources.places((f.filename, f.line) for f in user_frames(eqn))
        return Site(eqn, (*outer.places, *places), outer.backward or is_transposed(eqn))

    def compile(self, eqns: Sequence[Any], outputs: list[Any]) -> tuple[list[Any], Rule]:
        """Compile equations with literals as operands, so a Python loop's turns share the code."""
        operands, inputs, renamed = [], [], []
        numbers: dict[Any, int] = {}
        key: list[Any] = []
        kind = hooks.Var
        for eqn in eqns:
            invars = [a if isinstance(a, kind) else kind(a.aval) for a in eqn.invars]
            for atom, variable in zip(eqn.invars, invars, strict=True):
                if variable not in numbers:
                    numbers[variable] = len(numbers)
                    operands.append(_operand(atom))
                    inputs.append(variable)
            for variable in eqn.outvars:
                numbers[variable] = len(numbers)
            renamed.append(eqn.replace(invars=invars))
            params = tuple(each for each in eqn.params.items() if each[0] not in DERIVATIVE_RULES)
            key.append((eqn.primitive, params, *map(numbers.get, invars)))
        key += [tuple(v.aval for v in inputs), tuple(map(numbers.get, outputs))]
        if (signature := tuple(key)) not in self._compiled:
            jaxpr = from_equations(renamed, inputs, outputs)
            arrays = (v.aval for v in numbers if isinstance(v.aval, jax.core.ShapedArray))
            wide = any(str(aval.dtype).endswith(("t64", "x128")) for aval in arrays)
            self._compiled[signature] = _compiled(jaxpr, wide and not jax.config.jax_enable_x64)
        return operands, self._compiled[signature]


def _compiled(jaxpr: Any, enables_x64: bool) -> Rule:
    function = jax.jit(lambda *operands: jax.core.eval_jaxpr(jaxpr, (), *operands))

    def rule(machine: Machine, site: Site, operands: list[Any]) -> Any:
        try:
            with jax.enable_x64(True) if enables_x64 else contextlib.nullcontext():
                return function(*operands)
        except NotImplementedError as error:
            raise Stop(f"JAX can't run this on the CPU. {first_line(error)}") from error

    return rule


def _call(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    if 0 not in site.plans:
        site.plans[0] = body_of(site.eqn)
    return machine.call(site, site.plans[0], operands)


def _opaque(machine: Machine, site: Site, operands: list[Any]) -> Sequence[Any]:
    """Have JAX run an equation that has no rule, which works if its Refs stay inside it."""
    eqn = site.eqn
    reason = f"`{eqn.primitive.name}` isn't followed"
    takes_refs = any(value is None or isinstance(value, View) for value in operands)
    if takes_refs or any(map(is_ref, eqn.outvars)):
        raise Stop(f"{reason}, and it works on a Ref.")
    if 0 not in site.plans:
        inputs = [hooks.Var(atom.aval) for atom in eqn.invars]
        site.plans[0] = machine.compile([eqn.replace(invars=inputs)], eqn.outvars)[1]
    try:
        results = site.plans[0](machine, site, [_uncommitted(value) for value in operands])
    except ValueError as error:  # as from a kernel within that needs its accelerator
        raise Stop(f"{reason}, and JAX can't run it here. {first_line(error)}") from error
    machine.tape.note(site, "incomplete", f"{reason}: it ran, but its use of Refs isn't recorded.")
    return [_uncommitted(value) for value in results]


def _uncommitted(value: Any) -> Any:
    return values.loaded(values.stored(value), value.dtype)


def _parameters(jaxpr: Any) -> list[Any]:
    return [*jaxpr.constvars, *jaxpr.invars]


def _operand(atom: Any) -> Any:
    return atom if isinstance(atom, hooks.Var) else np.array(atom.val, atom.aval.dtype)
