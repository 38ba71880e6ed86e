// What a graph's hierarchy is made of: operations, and groups of them.

import type { GraphNode } from "../messages";

export interface Leaf {
  node: GraphNode;
  parent?: Group;
  /** A body's argument or the like, which is drawn but is no operation. */
  terminal?: boolean;
  /** The name of a group that held only this operation. */
  caption?: string;
  /** That group's class, if it was a module. */
  module?: string;
}

export interface Group {
  label: string;
  parent?: Group;
  members: Member[];
  operations: GraphNode[];
  origins: number[];
  /** How many launches its members are or hold. */
  launches: number;
  /** Unset if the user wrote it. A repeat holds instances, and `passes` holds columns. */
  kind?: "range" | "line" | "lead" | "repeat" | "passes";
  /** Its class, if it is a module. */
  module?: string;
  /** Set on the columns of `passes`. The backward one reads upwards, to mirror the forward one. */
  pass?: "forward" | "backward" | "afterwards";
  /** In a kernel graph, the index of the kernel that this launches. */
  kernel?: number;
  /** That kernel's short name. */
  does?: string;
  /** Equal for members that play the same part in two instances of a repeat. */
  role?: string;
  /** Of a repeat: a typical instance, and those whose operations or shapes differ from its. */
  usual?: Group;
  odd?: Group[];
  /** Whether no instance feeds the next. */
  parallel?: boolean;
  /** The trip count of a `scan`. */
  steps?: string;
}

export type Member = Leaf | Group;

export const isGroup = (member: Member): member is Group => "members" in member;

export function operationsOf(member: Member): GraphNode[] {
  return isGroup(member) ? member.operations : member.terminal ? [] : [member.node];
}

export function originsOf(member: Member): number[] {
  return (isGroup(member) ? member : member.node).origins ?? [];
}

/** Visits the ids of all nodes and terminals inside. */
export function eachId(member: Member, visit: (id: number) => unknown): void {
  if (isGroup(member)) for (const inner of member.members) eachId(inner, visit);
  else visit(member.node.id);
}

export function group(label: string, members: Member[], kind?: Group["kind"]): Group {
  return gather({ label, members, kind, operations: [], origins: [], launches: 0 });
}

// For each origin, the last call that saw it. A Set for each of 30,000 groups is too slow.
const seen: number[] = [];
let turns = 0;

/** Brings a group up to date with its members. */
export function gather(parent: Group): Group {
  parent.operations = [];
  parent.origins = [];
  parent.launches = 0;
  const turn = ++turns;
  for (const member of parent.members) {
    member.parent = parent;
    parent.launches += launchCount(member);
    // `operationsOf` would make an array for each of 100,000 leaves.
    if (isGroup(member)) for (const node of member.operations) parent.operations.push(node);
    else if (!member.terminal) parent.operations.push(member.node);
    for (const id of originsOf(member)) {
      if (seen[id] !== turn) parent.origins.push(id);
      seen[id] = turn;
    }
  }
  return parent;
}

/** Returns the groups around a member, innermost first. */
export function ancestors({ parent }: Member): Group[] {
  return parent ? [parent, ...ancestors(parent)] : [];
}

export function contains(outer: Group, { parent }: Member): boolean {
  return parent === outer || (parent !== undefined && contains(outer, parent));
}

/** The launch that a member is, or is part of. */
export function launchOf(member?: Member): Group | undefined {
  return !member || (isGroup(member) && member.kernel !== undefined)
    ? member
    : launchOf(member.parent);
}

export function launchCount(member: Member): number {
  if (!isGroup(member)) return 0;
  return member.kernel === undefined ? member.launches : 1;
}

export function launchesIn(member: Member): Group[] {
  if (!isGroup(member)) return [];
  return member.kernel === undefined ? member.members.flatMap(launchesIn) : [member];
}

/** Cuts a list wherever `joins` refuses two neighbours. */
export function runs<T>(items: T[], joins: (a: T, b: T) => boolean): T[][] {
  const found: T[][] = [];
  for (const [i, item] of items.entries()) {
    if (i && joins(items[i - 1], item)) found[found.length - 1].push(item);
    else found.push([item]);
  }
  return found;
}
