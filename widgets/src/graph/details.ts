// What a click on an operation shows: its parameters, and buttons that follow its values.

import { button, el } from "../dom";
import { bytes, number, operation, value } from "../format";
import type { Links } from "../links";
import type { GraphNode } from "../messages";
import type { Tree } from "./tree";

const MOST = 24; // neighbours listed

export function producers(node: GraphNode, { nodes }: Tree): GraphNode[] {
  return (node.inputs ?? []).map(([id]) => nodes[id]);
}

export function users({ id }: GraphNode, { nodes }: Tree): GraphNode[] {
  return nodes.filter((node) => node.inputs?.some(([producer]) => producer === id));
}

export function details(
  node: GraphNode,
  tree: Tree,
  links: Links,
  goTo: (node: GraphNode) => void,
): HTMLElement {
  const list = (others: GraphNode[], note: (i: number) => string) => {
    const rows = others.slice(0, MOST).map((other, i) => {
      const name = [!tree.terminals.has(other) && operation(other.op), other.name];
      const step = button(name.filter(Boolean).join(" ") || other.op, () => goTo(other));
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
  const facts: [string, string | HTMLElement][] = [
    ["from", list(producers(node, tree), type)],
    ["out", (node.outputs ?? []).map(value).join("\n")],
    ["used by", list(users(node, tree), () => "")],
    ["effect", [node.effect, node.ref && node.ref + (node.index ?? "")].join(" ").trim()],
    ["sharding", node.sharding ?? ""],
    ["runs", node.runs ? number(node.runs) : ""],
    ["FLOPs", node.flops ? number(node.flops) : ""],
    ["moves", node.nbytes ? bytes(node.nbytes) : ""],
    ["pass", node.backward ? "backward" : ""],
    ["lines", links.where(node.origins ?? [])],
    ["inside", (node.group ?? []).join(" › ")],
    ...(node.details ?? []),
  ];
  const rows = facts.flatMap(([key, text]) =>
    text ? [el("span", "kx-dim", key), el("span", "", text)] : [],
  );
  const heading = el("div", "", el("b", "", node.op), " ", el("span", "kx-dim", node.name));
  return el("div", "", heading, el("div", "kx-facts", ...rows));
}
