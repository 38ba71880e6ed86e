// Finds layers and unrolled loops: neighbours that do nearly the same, which fold into one ×12.

import { operation } from "../format";
import type { GraphNode, Trace } from "../wire";
import { placesOf, sharedFrames } from "./lines";
import { type Group, gather, group, isGroup, type Member, runs } from "./members";
import { byRange } from "./ranges";

const LEAST = 3; // instances
const LEAST_LOOSE = 12; // members in all, where an instance isn't one named group
const LONGEST = 400; // members of an instance
// The share of operations, with their shapes, that neighbours must have in common. It is below 1
// because a first layer often converts its input, and computes no gradient for it.
const ALIKE = 0.7;
const NATURAL = new Intl.Collator("en", { numeric: true });
const NUMBERED = /( #\d+|\[\d+\]|[_.]?\d+)(?= ›|$)/;

export function byRepeat(parent: Group, trace: Trace): void {
  const { members } = parent;
  if (members.length < LEAST) return;
  const roles = members.map(roleOf);
  const folded: Member[] = [];
  for (let at = 0; at < members.length; ) {
    const [period, times] = longestRepeat(roles, at);
    const named = period === 1 && isNamed(members[at]);
    if (times < LEAST || (!named && period * times < LEAST_LOOSE)) {
      folded.push(members[at++]);
      continue;
    }
    const instances = Array.from({ length: times }, () => {
      at += period;
      return named ? (members[at - 1] as Group) : group("", members.slice(at - period, at));
    });
    for (const run of runs(instances, alike)) {
      if (run.length >= LEAST) folded.push(repeat(run, named, trace));
      else for (const each of run) folded.push(...(named ? [each] : each.members));
    }
  }
  parent.members = folded;
  gather(parent);
}

/** `h[0]` and `block #2` without their numbers. */
export const stem = (label: string): string => label.replace(NUMBERED, "");

/** What tells an instance from the others. */
export function ordinal({ label }: Group): string {
  return label.match(NUMBERED)?.[0].replace(/^[ _.]/, "") ?? "#1";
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
function longestRepeat(roles: string[], at: number): [period: number, times: number] {
  let best: [number, number] = [1, 1];
  for (let period = 1; period <= LONGEST && at + LEAST * period <= roles.length; period++) {
    if (best[0] * best[1] >= (LEAST + 1) * period && period % best[0] === 0) continue;
    let end = at + period;
    while (end < roles.length && roles[end] === roles[end - period]) end++;
    const times = Math.floor((end - at) / period);
    if (times >= LEAST && period * times > best[0] * best[1]) best = [period, times];
  }
  return best;
}

function repeat(instances: Group[], named: boolean, trace: Trace): Group {
  const variants = new Map<string, Group[]>();
  for (const each of instances) {
    const same = variants.get(signature(each)) ?? [];
    variants.set(signature(each), same);
    same.push(each);
  }
  // The earliest layer, whichever way the pass runs, so that both passes show the same one.
  const usual = [...variants.values()]
    .reduce((a, b) => (b.length > a.length ? b : a))
    .reduce((a, b) => (NATURAL.compare(b.label, a.label) < 0 ? b : a));
  const label = named ? stem(usual.label) || "layer" : describe(usual, trace);
  for (const [i, each] of named ? [] : instances.entries()) {
    each.label = `${label} #${i + 1}`;
    byRange(each);
    gather(each);
  }
  const odd = instances.filter((each) => signature(each) !== signature(usual));
  return Object.assign(group(label, instances, "repeat"), { usual, odd });
}

/** A loop's body goes by its lines or, if it is all on one, by its first parts. */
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
