// Turns each node's group path into a tree that folds well.

import type { GraphNode, Module, Trace } from "../messages";
import type { Part } from "../scope";
import { withCalls } from "./calls";
import { givenEnds } from "./ends";
import { byLine } from "./lines";
import { type Group, gather, group, isGroup, type Leaf, type Member } from "./members";
import { isGradient, splitPasses } from "./passes";
import { byLead, byRange, numberRanges } from "./ranges";
import { byRepeat } from "./repeats";

export const SMALL = 60; // a graph with no more operations than this opens entirely

export interface Tree {
  root: Group;
  /** Both of these lists are indexed by a node's id. */
  nodes: GraphNode[];
  leaves: Leaf[];
  /** Inputs, constants and outputs. They are drawn beside whatever uses them, not in a group. */
  ends: GraphNode[];
  terminals: Set<GraphNode>;
  /** By an end's id, the nodes that it feeds or comes from. */
  neighbours: Map<number, number[]>;
  /** Three numbers each: producer, user, and the output, or -1 if it only orders effects. */
  edges: number[];
  /** The cell's own inputs and outputs. Any other is the compiler's, such as a saved value. */
  given: Set<GraphNode>;
}

export function buildTree(stage: Part, trace: Trace): Tree {
  const nodes: GraphNode[] = [];
  const edges: number[] = [];
  for (const node of [...stage.nodes, ...stage.terminals].sort((a, b) => a.id - b.id)) {
    nodes[node.id] = node;
    for (const [producer, output] of node.inputs ?? []) edges.push(producer, node.id, output);
    for (const earlier of node.after ?? []) edges.push(earlier, node.id, -1);
  }
  const neighbours = new Map(stage.terminals.map(({ id }): [number, number[]] => [id, []]));
  for (let at = 0; at < edges.length; at += 3) {
    neighbours.get(edges[at])?.push(edges[at + 1]);
    neighbours.get(edges[at + 1])?.push(edges[at]);
  }
  const passesOn = ({ id, inputs }: GraphNode) => inputs && neighbours.get(id)?.some((n) => n > id);
  const terminals = new Set(stage.terminals);
  const ends = stage.terminals.filter((t) => t.op !== "argument" && !passesOn(t));

  const root = group("", []);
  const subgroups = new Map<Group, Map<string, Group>>();
  const descend = (parent: Group, name: string) => {
    const named = subgroups.get(parent) ?? new Map<string, Group>();
    if (!named.has(name)) {
      parent.members.push(named.set(name, group(name, [])).get(name) as Group);
      subgroups.set(parent, named);
    }
    return named.get(name) as Group;
  };
  const leaves: Leaf[] = [];
  const outside = new Set(ends);
  // XLA views every weight before the first kernel, which says nothing of the modules' order.
  const hoisted = (node: GraphNode) => Number(Boolean(stage.launches) && node.op === "bitcast");
  const inner = nodes.filter((node) => !outside.has(node));
  for (const node of inner.sort((a, b) => hoisted(a) - hoisted(b))) {
    const parent = (stage.launches ? (node.group ?? []) : withCalls(node, trace)).reduce(
      descend,
      root,
    );
    leaves[node.id] = { node, terminal: terminals.has(node) };
    const home = node.opens ? descend(parent, node.opens) : parent;
    home.members.push(leaves[node.id]);
    if (node.op === "scan") home.steps = node.details?.find(([key]) => key === "length")?.[1];
  }
  for (const [path, kernel] of stage.launches ?? []) {
    Object.assign(path.reduce(descend, root), { kernel, does: stage.kernel_names?.[kernel] });
  }

  // A graph after a break keeps its frame even around one operation: it has its own inputs.
  const graphs = new Set(ends.filter((end) => end.op !== "constant").map((end) => end.group?.[0]));
  const framed = (g: Group) => g === root || (g.parent === root && graphs.has(g.label));
  const fold = (parent: Group, oneLine = false) => {
    if (!stage.launches && !oneLine) byLine(parent, trace, fold);
    byRepeat(parent, trace, !stage.partial);
    byLead(parent);
    byRange(parent);
  };
  // The user may call a module or function `backward` too.
  const differentiated = isGradient(trace) || stage.nodes.some((node) => node.backward);
  const shape = (parent: Group): Member => {
    if (differentiated) splitPasses(parent);
    for (const member of parent.members) member.parent = parent;
    parent.members = parent.members.map((member) => (isGroup(member) ? shape(member) : member));
    gather(parent).module = classOf(parent, trace);
    const only = !framed(parent) && unwrapped(parent);
    if (only) return only;
    // A `Sequential` only numbers its layers.
    if (parent.label.startsWith("[")) parent.label = parent.module + parent.label;
    if (parent.kind === "passes") return parent;
    if (stage.nodes.length > SMALL) fold(parent);
    else if (stage.partial) byRepeat(parent, trace, false); // one module, in every layer
    return gather(parent);
  };
  shape(root);
  numberRanges(root);
  const given = givenEnds(ends, nodes, trace);
  return { root, nodes, leaves, terminals, ends, neighbours, edges, given };
}

/** The class of the module that a group is, or "". */
function classOf({ label, parent, origins }: Group, { chains, chain_of }: Trace): string {
  const name = (label.startsWith("[") ? (parent?.label ?? "") : ".") + label.replace(/ #\d+$/, "");
  const named = ([path]: Module) => `.${path.replace(/ #\d+$/, "")}`.endsWith(name);
  // A kernel may start with what it took over from the module before.
  const ends = [...origins.slice(0, 1), ...origins.slice(-1)];
  return ends.flatMap((id) => chains[chain_of[id]]).findLast(named)?.[1] ?? "";
}

/** A group of one adds a frame and says nothing, so it lends its name to its member instead. */
function unwrapped({ members, label, kernel, pass, module }: Group): Member | false {
  const [only] = members;
  if (members.length > 1 || kernel !== undefined) return false;
  only.module ||= module;
  if (!isGroup(only)) {
    if (!pass) only.caption = only.caption ? `${label} › ${only.caption}` : label;
    return !pass && only;
  }
  if (only.kind === "passes" || (pass && only.kernel !== undefined)) return false;
  return Object.assign(only, { label: `${label} › ${only.label}`, pass });
}
