// Groups a long function's operations by the line that wrote them, under the name that it assigns.

import type { GraphNode, Place, Trace } from "../messages";
import { assigned, context, placesOf, statement } from "./code";
import { type Group, group, isGroup, type Member, operationsOf, runs } from "./members";

const FEW = 12; // members that need no grouping

/** `fold` is given each new group, and told if it is one statement rather than a whole call. */
export function byLine(
  parent: Group,
  trace: Trace,
  fold: (line: Group, own: boolean) => void,
): void {
  if (parent.members.length <= FEW) return;
  const depth = sharedFrames(parent.operations, trace);
  const calls = (node: GraphNode) => placesOf(node, trace).length > depth + 1;
  const lineOf = (member: Member) => {
    const operations = operationsOf(member);
    const last = operations.at(-1);
    // The user's own calls and modules stay in sight. Library functions and fusions don't.
    const library = !isGroup(member) || (!operations.some(calls) && isLibrary(member));
    const minor = library && !member.module;
    const place = last && minor && placesOf(last, trace)[depth];
    return place ? statement(place, trace) : undefined;
  };
  const placed = parent.members.map((member) => ({ member, place: lineOf(member) }));
  const lines = runs(placed, (a, b) => same(a.place, b.place));
  if (lines.length === 1) return;
  parent.members = lines.map((run) => {
    const [{ member, place }] = run;
    if (run.length === 1 || !place) return member;
    const members = run.map((each) => each.member);
    const line = group("", members, "line");
    const callee = line.operations.every(calls) && placesOf(line.operations[0], trace)[depth + 1];
    const called = callee ? context(callee, trace).name : undefined;
    const own = !called || called === context(place, trace).name; // as a comprehension is
    line.label = own ? (assigned(place, trace) ?? `line ${place[1]}`) : called;
    line.role = `line ${place}`;
    fold(line, own);
    const [only, other] = line.members;
    // A line that is all one unrolled loop needs no frame besides the repeat's.
    if (other || !isGroup(only) || !only.usual) return line;
    return Object.assign(only, { label: line.label, role: line.role });
  });
}

/** How many of the user's frames, from the outermost, these operations have in common. */
export function sharedFrames(operations: GraphNode[], trace: Trace): number {
  let first: Place[] | undefined;
  let depth = 0;
  for (const node of operations) {
    const places = placesOf(node, trace);
    if (!places.length) continue;
    if (!first) [first, depth] = [places, places.length];
    for (let at = 0; at < depth; at++) if (!same(first[at], places[at])) depth = at;
  }
  return depth;
}

/** `einsum` names a scope after its formula. */
function isLibrary({ label, operations }: Group): boolean {
  const opener = operations.at(-1)?.op ?? "";
  return operations.length <= 3 || label.includes("->") || /^(p?jit|fusion|custom_)/.test(opener);
}

function same(a?: Place, b?: Place): boolean {
  return Boolean(a && b && a[0] === b[0] && a[1] === b[1]);
}
