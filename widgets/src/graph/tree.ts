// Turns each node's group path into a tree that folds well, and picks the groups that start open.

import type { GraphNode, Stage } from "../wire";

const SMALL = 60; // a graph with no more operations than this opens entirely
const BUDGET = 40; // boxes in the first view of a bigger one
const LONGEST_RUN = 8; // loose operations in a row, in a group that also has subgroups
const REPEATS = 3; // more alike siblings than this are layers, which read best folded
const CHUNK = 25;

export interface Leaf {
  node: GraphNode;
  parent: Group;
  /** The name of a group that held only this operation. */
  caption?: string;
}

export interface Group {
  label: string;
  parent?: Group;
  members: Member[];
  operations: GraphNode[];
  origins: number[];
  /** Made here to keep a long sequence readable; not something that the user wrote. */
  automatic?: boolean;
  /** In a kernel graph, the index of the kernel that this launches. */
  kernel?: number;
}

export type Member = Leaf | Group;

export interface Tree {
  root: Group;
  leaves: Map<number, Leaf>;
  /** Inputs, constants and outputs. They are drawn beside whatever uses them, not in a group. */
  ends: GraphNode[];
  terminals: Set<GraphNode>;
}

export const isGroup = (member: Member): member is Group => "members" in member;

/** The launch that a member is, or is part of. */
export function launchOf(member?: Member): Group | undefined {
  return !member || (isGroup(member) && member.kernel !== undefined)
    ? member
    : launchOf(member.parent);
}

export function launchesIn(member: Member): Group[] {
  if (!isGroup(member)) return [];
  return member.kernel === undefined ? member.members.flatMap(launchesIn) : [member];
}

export function buildTree(stage: Stage): Tree {
  const used = new Set<number>();
  for (const node of [...stage.nodes, ...stage.terminals]) {
    for (const [producer] of node.inputs ?? []) used.add(producer);
  }
  const inner = (t: GraphNode) => t.op === "argument" || (t.inputs && used.has(t.id));
  const nodes = [...stage.nodes, ...stage.terminals.filter(inner)].sort((a, b) => a.id - b.id);

  const root = group("", []);
  const subgroups = new Map<Group, Map<string, Group>>();
  const leaves = new Map<number, Leaf>();
  for (const node of nodes) {
    let parent = root;
    for (const name of [...(node.group ?? []), ...(node.opens ? [node.opens] : [])]) {
      const named = subgroups.get(parent) ?? new Map<string, Group>();
      const child = named.get(name) ?? group(name, []);
      if (!named.has(name)) parent.members.push(child);
      subgroups.set(parent, named.set(name, child));
      parent = child;
    }
    const leaf = { node, parent };
    parent.members.push(leaf);
    leaves.set(node.id, leaf);
  }

  for (const [path, kernel] of stage.launches ?? []) {
    const launch = path.reduce(
      (at: Group | undefined, name) => at && subgroups.get(at)?.get(name),
      root,
    );
    if (launch) launch.kernel = kernel;
  }

  const terminals = new Set(stage.terminals);
  const ends = stage.terminals.filter((t) => !inner(t));
  // A graph after a break keeps its frame even around one operation: it has its own inputs.
  const graphs = new Set(ends.filter((end) => end.op !== "constant").map((end) => end.group?.[0]));
  for (const [i, member] of root.members.entries()) {
    if (isGroup(member) && graphs.has(member.label)) member.members = member.members.map(unwrap);
    else root.members[i] = unwrap(member);
  }
  if (stage.nodes.length > SMALL) chunk(root);
  summarise(root, terminals);
  if (stage.launches) numberLaunches(root);
  return { root, leaves, terminals, ends };
}

/** Opens the largest groups first, and alike siblings together, until the budget is spent. */
export function initiallyOpen(root: Group): Set<Group> {
  const open = new Set([root]);
  // Kernels start folded: what passes between them is the point of their graph.
  const openable = (g: Group) => g.members.filter(isGroup).filter((m) => m.kernel === undefined);
  let folded = openable(root);
  let boxes = root.members.length;
  const stem = (g: Group) => g.label.replace(/[\d\s#,–]+/g, "");
  while (folded.length) {
    const largest = folded.reduce((a, b) => (b.operations.length > a.operations.length ? b : a));
    const alike = folded.filter((g) => g.parent === largest.parent && stem(g) === stem(largest));
    const added = alike.reduce((sum, g) => sum + g.members.length - 1, 0);
    const onlyWraps = boxes < 10 && alike.length === 1;
    const tooMuch = alike.length > REPEATS || (boxes + added > BUDGET && !onlyWraps);
    if (root.operations.length > SMALL && tooMuch) break;
    boxes += added;
    for (const g of alike) open.add(g);
    folded = [...folded, ...alike.flatMap(openable)];
    folded = folded.filter((g) => !open.has(g));
  }
  return open;
}

function group(label: string, members: Member[]): Group {
  return { label, members, operations: [], origins: [] };
}

/** A group of one adds a frame and says nothing, so it lends its name to its member instead. */
function unwrap(member: Member): Member {
  if (!isGroup(member)) return member;
  member.members = member.members.map(unwrap);
  if (member.members.length > 1 || member.kernel !== undefined) return member;
  const [only] = member.members;
  if (isGroup(only)) only.label = `${member.label} › ${only.label}`;
  else only.caption = only.caption ? `${member.label} › ${only.caption}` : member.label;
  return only;
}

/** Folds runs of loose operations, and then any long list of members, in program order. */
function chunk(parent: Group): void {
  const subgroups = parent.members.filter(isGroup);
  subgroups.forEach(chunk);
  if (subgroups.length && parent.members.length > CHUNK) {
    const runs: Member[][] = [];
    for (const member of parent.members) {
      const run = runs.at(-1);
      if (run && !isGroup(member) && !isGroup(run[0])) run.push(member);
      else runs.push([member]);
    }
    parent.members = runs.flatMap((run) => (run.length > LONGEST_RUN ? [automatic(run)] : run));
  }
  parent.members = split(parent.members);
}

function split(members: Member[]): Member[] {
  if (members.length <= BUDGET) return members;
  let size = members.length > 5 * CHUNK ? CHUNK : 10;
  while (members.length > size * CHUNK) size *= size % 100 ? 4 : 5;
  const parts: Member[] = [];
  for (let at = 0; at < members.length; at += size) {
    const part = members.slice(at, at + size);
    parts.push(part.length > 1 ? automatic(part) : part[0]);
  }
  return parts;
}

function automatic(members: Member[]): Group {
  return { ...group("", split(members)), automatic: true };
}

/** Where a long sequence of kernels was cut into ranges, they count kernels. */
function numberLaunches(parent: Group, before = 0): void {
  for (const member of parent.members.filter(isGroup)) {
    const launches = launchesIn(member).length;
    if (member.automatic && launches) member.label = `launches ${before + 1}–${before + launches}`;
    if (member.kernel === undefined) numberLaunches(member, member.automatic ? before : 0);
    before += launches;
  }
}

/** `before` counts the operations ahead of this group in the nearest one that the user wrote. */
function summarise(parent: Group, terminals: Set<GraphNode>, before = 0): void {
  for (const member of parent.members) {
    member.parent = parent;
    if (isGroup(member)) {
      summarise(member, terminals, member.automatic ? before + parent.operations.length : 0);
      for (const node of member.operations) parent.operations.push(node);
    } else if (!terminals.has(member.node)) parent.operations.push(member.node);
  }
  parent.origins = [...new Set(parent.operations.flatMap((node) => node.origins ?? []))];
  if (parent.automatic) {
    const range = [before + 1, before + parent.operations.length];
    parent.label = `ops ${range.map((n) => n.toLocaleString("en")).join("–")}`;
  }
}
