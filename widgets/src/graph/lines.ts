// Groups a long function's operations by the line that wrote them, under the name that it assigns.

import type { GraphNode, Place, Source, Trace } from "../wire";
import { type Group, group, isGroup, type Member, operationsOf, runs } from "./members";

const FEW = 12; // members that need no grouping
const ASSIGNED = /^\s*([\p{L}_][\p{L}\w, .[\]'"]*?)\s*(?::[^=]+|[-+*/@])?=(?!=)/u;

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
    const minor = !isGroup(member) || (!operations.some(calls) && isLibrary(member));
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
    const called = callee ? enclosing(callee, trace) : undefined;
    const own = !called || called === enclosing(place, trace); // as a comprehension is
    line.label = own ? (ASSIGNED.exec(textAt(place, trace))?.[1] ?? `line ${place[1]}`) : called;
    line.role = `line ${place}`;
    fold(line, own);
    return line;
  });
}

export function placesOf({ origins }: GraphNode, trace: Trace): Place[] {
  return (origins && trace.origins[origins[0]]) || [];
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

function textAt([source, line]: Place, trace: Trace): string {
  return trace.sources[source].lines.find(([number]) => number === line)?.[1] ?? "";
}

const statements = new WeakMap<Source, Map<number, number>>();

/** Its first line: a line continues the one that it is indented under, unless that opens a block. */
function statement([at, line]: Place, trace: Trace): Place {
  const source = trace.sources[at];
  if (!statements.has(source)) {
    const starts = new Map<number, number>();
    let open = { number: 0, indent: Infinity };
    for (const [number, text] of source.lines) {
      const indent = text.search(/\S/);
      if (indent < 0 || text[indent] === "#") continue;
      if (indent <= open.indent && !")]}".includes(text[indent])) open = { number, indent };
      starts.set(number, open.number);
      if (/:\s*(#.*)?$/.test(text)) open = { number: 0, indent: Infinity };
    }
    statements.set(source, starts);
  }
  return [at, statements.get(source)?.get(line) || line];
}

/** The name of the function that a line is in. */
function enclosing([source, line]: Place, trace: Trace): string | undefined {
  const indent = textAt([source, line], trace).search(/\S/);
  const header = trace.sources[source].lines.findLast(
    ([number, text]) => number <= line && /^\s*def /.test(text) && text.search(/\S/) < indent,
  );
  return header?.[1].match(/def ([^\s(]+)/)?.[1];
}
