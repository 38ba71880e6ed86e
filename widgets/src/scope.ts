// What follows from choosing a module: a graph of only its operations, and a way back.

import { button, el } from "./dom";
import type { Links } from "./links";
import type { GraphNode, Stage } from "./messages";

/** Returns the chosen module's part of a stage. What the rest computes for it becomes an input. */
export function within(stage: Stage, links: Links): Stage {
  if (!links.scope) return stage;
  const inside = stage.nodes.filter((node) => links.inScope(node.origins ?? []));
  const ids = new Set(inside.map(({ id }) => id));
  const used = new Set(inside.flatMap(({ inputs = [] }) => inputs.map(([id]) => id)));
  const nodes = inside.map((node) => ({ ...node, after: node.after?.filter((n) => ids.has(n)) }));
  const terminals = [...stage.terminals, ...stage.nodes]
    .filter(({ id }) => used.has(id) && !ids.has(id))
    .map(({ id, op, name, outputs }): GraphNode => {
      return { id, op: op === "constant" ? op : "input", name: name || op, outputs };
    });
  const groups = new Set(inside.flatMap(({ group = [] }) => prefixes(group)));
  const launches = stage.launches?.filter(([path]) => groups.has(`${path}`));
  return { ...stage, nodes, terminals, launches };
}

function prefixes(group: string[]): string[] {
  return group.map((_, at) => `${group.slice(0, at + 1)}`);
}

export function scopeBar(links: Links): (Node | string)[] {
  if (!links.scope) return [];
  const back = button("Show the whole model", () => links.widen());
  return ["Showing only ", el("code", "", links.scope.label), back];
}
