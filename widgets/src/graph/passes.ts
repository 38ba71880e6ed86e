// Sets a gradient's passes side by side: forward, backward, and whatever uses the gradients.

import type { GraphNode, Trace } from "../messages";
import { type Group, group, isGroup, type Member } from "./members";

const gradients = new WeakMap<Trace, boolean>();

export function isGradient(trace: Trace): boolean {
  if (!gradients.has(trace))
    gradients.set(
      trace,
      trace.graph.nodes.some((node) => node.backward),
    );
  return gradients.get(trace) as boolean;
}

export function splitPasses(parent: Group): void {
  const { members } = parent;
  const at = members.findIndex((m) => isGroup(m) && m.label === "backward" && !m.pass);
  if (at < 0) return;
  const backward = members[at] as Group;
  const saved = new Set(nodesIn(backward).flatMap((n) => (n.inputs ?? []).map(([id]) => id)));
  const forward: Member[] = [];
  const afterwards: Member[] = [];
  for (const [i, member] of members.entries()) {
    // A compiler may schedule part of the forward pass late.
    if (i < at || (i > at && nodesIn(member).some((n) => saved.has(n.id)))) forward.push(member);
    else if (i > at) afterwards.push(member);
  }
  if (!forward.length) return;
  const column = (pass: Group["pass"] & string, inside: Member[]): Group => {
    const [only] = inside;
    const named = inside.length === 1 && isGroup(only) && only.label === pass;
    return Object.assign(named ? only : group(pass, inside), { pass });
  };
  const columns = [column("forward", forward), column("backward", [backward])];
  // A last operation or two, such as the call that encloses it all, go below the columns.
  if (afterwards.flatMap(nodesIn).length > 2) {
    columns.push(column("afterwards", afterwards.splice(0)));
  }
  parent.members = [group("", columns, "passes"), ...afterwards];
}

function nodesIn(member: Member): GraphNode[] {
  return isGroup(member) ? member.members.flatMap(nodesIn) : [member.node];
}
