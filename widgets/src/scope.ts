// What follows from choosing a module: a graph of only its operations, and a way back.

import { button, el } from "./dom";
import { operation } from "./format";
import type { Links } from "./links";
import type { GraphNode, Stage } from "./messages";

export interface Part extends Stage {
  partial?: boolean;
}

/** Whether an input or output stands for the rest of the model. */
export const isCut = (end: GraphNode): boolean => "cut" in end;

/** Returns the chosen module's part of a stage. The rest becomes its inputs and outputs. */
export function within(stage: Stage, links: Links): Part {
  if (!links.scope) return stage;
  const chosen = (node: GraphNode) => links.inScope(node.origins ?? []);
  // A kernel is shown whole, or else the bytes on its arrows would be wrong.
  const touched = new Set(stage.nodes.filter(chosen).flatMap(paths));
  const launches = stage.launches?.filter(([path]) => touched.has(`${path}`));
  const launched = new Set(launches?.map(([path]) => `${path}`));
  const kept = (node: GraphNode) => chosen(node) || paths(node).some((path) => launched.has(path));
  const nodes = stage.nodes.filter(kept);
  const ids = new Set(nodes.map(({ id }) => id));
  const used = new Set(nodes.flatMap(({ inputs = [] }) => inputs.map(([id]) => id)));

  const all = [...stage.terminals, ...stage.nodes];
  const byId = new Map(all.map((node) => [node.id, node]));
  const cut = (op: string, word: string, other: GraphNode) => {
    const module = other.origins && links.modules(other.origins[0]).at(-1)?.[0];
    const what = [module?.split(".").at(-1), operation(other.op)].filter(Boolean).join("'s ");
    const name =
      other.op === op ? other.name : `${word} ${launches || !other.origins ? "the rest" : what}`;
    return { op, name, cut: true };
  };
  const terminals: GraphNode[] = [];
  const leaving = new Set<string>();
  let next = all.reduce((most, { id }) => Math.max(most, id), 0);
  for (const node of all.filter(({ id }) => !ids.has(id))) {
    const { id, op, inputs = [], outputs } = node;
    if (used.has(id)) {
      const given = !inputs.length && (op === "input" || op === "constant");
      terminals.push(given ? node : { id, outputs, ...cut("input", "from", node) });
    }
    for (const edge of inputs) {
      if (!ids.has(edge[0]) || leaving.has(`${edge}`)) continue;
      leaving.add(`${edge}`);
      const value = byId.get(edge[0])?.outputs?.slice(edge[1], edge[1] + 1);
      terminals.push({ id: ++next, inputs: [edge], outputs: value, ...cut("output", "to", node) });
    }
  }
  return { ...stage, nodes, terminals, launches, partial: true };
}

/** The path of each group around a node. */
function paths({ group = [], opens }: GraphNode): string[] {
  const whole = opens ? [...group, opens] : group;
  return whole.map((_, at) => `${whole.slice(0, at + 1)}`);
}

export function scopeBar(links: Links): (Node | string)[] {
  if (!links.scope) return [];
  const back = button("Show the whole model", () => links.widen());
  return ["Showing only ", el("code", "", links.scope.label), back];
}
