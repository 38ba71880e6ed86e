// What a click on an operation shows: its parameters, and buttons that follow its values.

import { button, el } from "../dom";
import { bytes, number, operation, value } from "../format";
import type { Links } from "../links";
import type { GraphNode } from "../messages";
import { isCut } from "../scope";
import type { Tree } from "./tree";

const MOST = 24; // neighbours listed

export function producers(node: GraphNode, { nodes }: Tree): GraphNode[] {
  return (node.inputs ?? []).map(([id]) => nodes[id]);
}

export function users({ id }: GraphNode, { nodes }: Tree): GraphNode[] {
  return nodes.filter((node) => node.inputs?.some(([producer]) => producer === id));
}

/** What a node is called: its operation, or "input x". A compiler's variable means little. */
export function named(node: GraphNode, { terminals }: Tree): string {
  const { op, name } = node;
  if (!terminals.has(node)) return operation(op);
  return op === "argument" || isCut(node) || name === op ? (name ?? op) : `${op} ${name ?? ""}`;
}

/** "argument 1" counts from zero, as the frameworks do, and is the "2nd argument". */
function counted(key: string): string {
  const [, noun, index] = /^(argument|operand) (\d+)$/.exec(key) ?? [];
  if (!noun) return key;
  const n = Number(index) + 1;
  return `${n}${(Math.floor(n / 10) % 10 !== 1 && ["", "st", "nd", "rd"][n % 10]) || "th"} argument`;
}

export function details(
  node: GraphNode,
  tree: Tree,
  links: Links,
  goTo: (node: GraphNode) => void,
): HTMLElement {
  const list = (others: GraphNode[], note: (i: number) => string) => {
    const rows = others.slice(0, MOST).map((other, i) => {
      const step = button(named(other, tree), () => goTo(other));
      step.className = "kx-follow";
      return el("div", "", step, " ", note(i));
    });
    const more = others.length > MOST && `and ${number(others.length - MOST)} more`;
    return rows.length ? el("span", "", ...rows, more) : "";
  };
  const type = (i: number) => {
    const [id, output] = node.inputs?.[i] ?? [];
    const found = tree.nodes[id ?? -1]?.outputs?.[output ?? 0];
    return found ? value(found) : "";
  };
  const line = ({ origins = [] }: GraphNode) => {
    const [source, at] = links.trace.origins[origins[0]]?.at(-1) ?? [];
    if (source === undefined) return "";
    return source ? `${links.trace.sources[source].label}, line ${at}` : `line ${at}`;
  };
  const next = users(node, tree);
  const [path, kind] = (node.origins && links.modules(node.origins[0]).at(-1)) || [];
  const single = node.origins?.length === 1;
  const groups = (node.group ?? []).join(" › ");
  const module = single && kind ? `${path} (${kind})` : "";
  // The module's path says it all, unless the operation is in a call or a branch there.
  const inside = module && path?.endsWith(node.group?.at(-1) ?? "") ? "" : groups;
  const facts: [string, string | HTMLElement][] = [
    ["takes", list(producers(node, tree), type)],
    ...(node.details ?? []).map(([key, text]): [string, string] => [counted(key), text]),
    ["gives", (node.outputs ?? []).map(value).join("\n")],
    ["used by", list(next, (i) => line(next[i]))],
    ["effect", [node.effect, node.ref && node.ref + (node.index ?? "")].join(" ").trim()],
    ["sharding", node.sharding ?? ""],
    ["runs", node.runs ? number(node.runs) : ""],
    ["FLOPs", node.flops ? number(node.flops) : ""],
    ["reads and writes", node.nbytes ? bytes(node.nbytes) : ""],
    ["pass", node.backward ? "backward" : ""],
    single ? ["written at", line(node)] : ["lines", links.where(node.origins ?? [], true)],
    ["module", module],
    ["inside", inside],
    ["compiler's name", tree.terminals.has(node) ? "" : (node.name ?? "")],
  ];
  const rows = facts.flatMap(([key, text]) =>
    text ? [el("span", "kx-dim", key), el("span", "", text)] : [],
  );
  const heading = el(
    "div",
    "",
    el("b", "", tree.terminals.has(node) ? named(node, tree) : node.op),
  );
  return el("div", "", heading, el("div", "kx-facts", ...rows));
}
