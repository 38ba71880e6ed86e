// Finds layers and unrolled loops: neighbours that do nearly the same, which fold into one ×12.

import { operation } from "../format";
import type { GraphNode, Trace } from "../messages";
import { placesOf } from "./code";
import { sharedFrames } from "./lines";
import { ancestors, type Group, group, isGroup, type Member, operationsOf, runs } from "./members";
import { isGradient } from "./passes";
import { byRange } from "./ranges";

const LEAST = 3; // instances
const LEAST_LOOSE = 12; // operations in all, where an instance isn't one named group
const LONGEST = 400; // members of an instance
// The share of operations, with their shapes, that neighbours must have in common. It is below 1
// because a first layer often converts its input, and computes no gradient for it.
const ALIKE = 0.7;
const CALL = / #\d+(?= ›|$)/g;
const NUMBERED = /(\[\d+\]|[_.]?\d+)(?= ›|$)/g;

/** Unless the graph is `whole`, one instance may feed the next through what it leaves out. */
export function byRepeat(parent: Group, trace: Trace, whole: boolean): void {
  const { members } = parent;
  if (members.length < LEAST) return;
  const names = members.map(roleOf);
  const numbers = new Map(names.map((name, i) => [name, i])); // which compare faster
  const roles = Int32Array.from(names, (name) => numbers.get(name) as number);
  const folded: Member[] = [];
  for (let at = 0; at < members.length; ) {
    const [period, times] = longestRepeat(roles, at);
    const named = period === 1 && isNamed(members[at]);
    const size = () => members.slice(at, at + period).flatMap(operationsOf).length * times;
    const chosen = !whole && members[at].module; // a layer's module of one operation
    if (times < LEAST || (!named && !chosen && size() < LEAST_LOOSE)) {
      folded.push(members[at++]);
      continue;
    }
    const instances = Array.from({ length: times }, () => {
      at += period;
      return named ? (members[at - 1] as Group) : group("", members.slice(at - period, at));
    });
    for (const run of runs(instances, alike)) {
      const someEqual = new Set(run.map(signature)).size < run.length;
      if (run.length >= LEAST && someEqual) {
        const parallel = whole && !run.slice(1).some((each, i) => feeds(run[i], each));
        folded.push(Object.assign(repeat(run, named, parent, trace), { parallel }));
      } else for (const each of run) folded.push(...(named ? [each] : each.members));
    }
  }
  parent.members = folded;
  for (const member of folded) member.parent = parent;
}

/** `h[0]` and `block #2` without their numbers. */
export const stem = (label: string): string => callee(label).replace(NUMBERED, "");

const callee = (label: string): string => label.replace(CALL, "");

/** Whether these are calls of one thing: `layer2` and `layer2 #2`, not `layer1` and `layer2`. */
const areCalls = (instances: Group[]) => new Set(instances.map((i) => callee(i.label))).size === 1;

/** What tells an instance from the others. */
export function ordinal({ label }: Group, instances: Group[]): string {
  const number = areCalls(instances) ? label.match(CALL) : callee(label).match(NUMBERED);
  return number?.[0].replace(/^[ _.]/, "") ?? "#1";
}

export function roleOf(member: Member): string {
  if (!isGroup(member)) return `${member.node.op} ${stem(member.caption ?? "")}`;
  member.role ??= stem(member.label);
  return member.role;
}

function isNamed(member: Member): boolean {
  return isGroup(member) && !member.kind && member.kernel === undefined;
}

/** The period and count of the repeat that starts here and covers most. */
function longestRepeat(roles: Int32Array, at: number): [period: number, times: number] {
  let best: [number, number] = [1, 1];
  for (let period = 1; period <= LONGEST && at + LEAST * period <= roles.length; period++) {
    if (roles[at] !== roles[at + period] || roles[at] !== roles[at + 2 * period]) continue;
    if (best[0] * best[1] >= (LEAST + 1) * period && period % best[0] === 0) continue;
    let end = at + period;
    while (end < roles.length && roles[end] === roles[end - period]) end++;
    const times = Math.floor((end - at) / period);
    if (times >= LEAST && period * times > best[0] * best[1]) best = [period, times];
  }
  return best;
}

function repeat(instances: Group[], named: boolean, parent: Group, trace: Trace): Group {
  const reversed =
    instances[0].operations[0]?.backward ||
    [parent, ...ancestors(parent)].some(({ pass }) => pass === "backward");
  const forwards = reversed ? instances.toReversed() : instances;
  const variants = new Map<string, Group[]>();
  for (const each of forwards) {
    const same = variants.get(signature(each)) ?? [];
    variants.set(signature(each), same);
    same.push(each);
  }
  const commonest = [...variants.values()].reduce((a, b) => (b.length > a.length ? b : a));
  // In a backward pass the first layer is seldom typical, and both passes should show the same one.
  const usual = isGradient(trace) && commonest[0] === forwards[0] ? commonest[1] : commonest[0];
  const name = () => (areCalls(instances) ? callee : stem)(usual.label) || "layer";
  const label = named ? name() : describe(usual, trace);
  for (const [i, each] of named ? [] : forwards.entries()) {
    each.label = `${label} #${i + 1}`;
    byRange(each);
  }
  const odd = instances.filter((each) => signature(each) !== signature(usual));
  return Object.assign(group(label, instances, "repeat"), { usual, odd, module: usual.module });
}

function feeds(a: Group, b: Group): boolean {
  const made = new Set(a.operations.map(({ id }) => id));
  const needs = ({ inputs = [], after = [] }: GraphNode) => [...inputs.map(([id]) => id), ...after];
  // What a loop's or a branch's body takes passes through its arguments, which aren't listed.
  return b.operations.some((node) => node.opens || needs(node).some((id) => made.has(id)));
}

/** Names a loop's body after its lines or, if it is all on one, after its first parts. */
function describe({ members, operations }: Group, trace: Trace): string {
  const depth = sharedFrames(operations, trace);
  const lines = new Set(operations.flatMap((node) => placesOf(node, trace)[depth]?.[1] ?? []));
  const [first, last] = [Math.min(...lines), Math.max(...lines)];
  if (first < last) return `lines ${first}–${last}`;
  const names = members.map((m) => (isGroup(m) ? stem(m.label) : operation(m.node.op)));
  const distinct = [...new Set(names)];
  return distinct.slice(0, 2).join(", ") + (distinct.length > 2 ? ", …" : "");
}

const signatures = new WeakMap<Group, string>();

function signature(instance: Group): string {
  if (!signatures.has(instance)) signatures.set(instance, instance.operations.map(key).join("\n"));
  return signatures.get(instance) as string;
}

function key({ op, outputs }: GraphNode): string {
  return `${op} ${outputs}`;
}

function alike(a: Group, b: Group): boolean {
  if (signature(a) === signature(b)) return true;
  const left = new Map<string, number>();
  for (const each of signature(a).split("\n")) left.set(each, (left.get(each) ?? 0) + 1);
  const shared = signature(b)
    .split("\n")
    .filter((each) => (left.set(each, (left.get(each) ?? 0) - 1).get(each) as number) >= 0);
  return shared.length >= ALIKE * Math.max(a.operations.length, b.operations.length);
}
