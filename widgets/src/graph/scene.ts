// What is visible for a given set of open groups: boxes, frames, and the arrows between boxes.

import type { GraphNode, Value } from "../messages";
import { placeEnds } from "./ends";
import { contains, eachId, type Group, isGroup, type Member, originsOf } from "./members";
import { roleOf } from "./repeats";
import type { Tree } from "./tree";

export interface Folding {
  open: Set<Group>;
  /** The instance that an open repeat shows, where that isn't its usual one; null for all. */
  shown: Map<Group, Group | null>;
}

export interface Frame {
  group: Group;
  within?: Frame;
  /** For a repeat that shows only one instance, which one. */
  instance?: Group;
}

export interface Box {
  member: Member;
  within?: Frame;
  /** Its origins, with those of its counterparts in the instances that aren't shown. */
  origins: number[];
  /** The inputs, constants and outputs that it mentions, in place of their own boxes. */
  tucked: GraphNode[];
}

export interface Arrow {
  from: Box;
  to: Box;
  /** The values that it carries. With none, it only orders two effects. */
  values: Map<string, Value | undefined>;
  /** Whether it is there only for instances that aren't shown. */
  borrowed: boolean;
}

export interface Scene {
  boxes: Box[];
  /** Open groups, outermost first. */
  frames: Frame[];
  arrows: Arrow[];
  /** By node id. A node in an instance that isn't shown has its counterpart's box. */
  boxOf: Box[];
  /** For such a node, the repeat that hides it. */
  hiddenBy: (Group | undefined)[];
}

export function shownOf(repeat: Group, { shown }: Folding): Group | undefined {
  return (shown.has(repeat) ? shown.get(repeat) : repeat.usual) ?? undefined;
}

export function buildScene(tree: Tree, folding: Folding): Scene {
  const size = tree.nodes.length;
  const scene: Scene = {
    boxes: [],
    frames: [],
    arrows: [],
    boxOf: new Array(size),
    hiddenBy: new Array(size),
  };
  const boxes = new Map<Member, Box>();
  const unmatched = new Set<number>(); // hidden nodes with no counterpart, which get no arrows

  const claim = (member: Member, box: Box, repeat?: Group) => {
    eachId(member, (id) => {
      scene.boxOf[id] = box;
      scene.hiddenBy[id] = repeat;
    });
  };
  /** Draws a hidden member as its counterpart, as a loop's body stands for every turn. */
  const echo = (hidden: Member, shown: Member, repeat: Group): void => {
    const box = boxes.get(shown);
    if (box) {
      claim(hidden, box, repeat);
      for (const id of originsOf(hidden)) box.origins.push(id);
    } else if (isGroup(shown)) {
      const parts = isGroup(hidden) ? hidden.members : [hidden];
      const instance = shownOf(shown, folding);
      const others = instance ? [] : counterparts(parts, shown.members);
      for (const [i, part] of parts.entries()) {
        if (!instance && !others[i]) eachId(part, (id) => unmatched.add(id));
        echo(part, instance ?? others[i] ?? shown.members[0], repeat);
      }
    }
  };
  const place = (member: Member, within?: Frame) => {
    if (isGroup(member) && (folding.open.has(member) || member.kind === "passes")) {
      const instance = shownOf(member, folding);
      const frame = { group: member, within, instance };
      scene.frames.push(frame);
      for (const inner of (instance ?? member).members) place(inner, frame);
      for (const other of instance ? member.members : []) {
        if (instance && other !== instance) echo(other, instance, member);
      }
    } else {
      const box = { member, within, origins: originsOf(member).slice(), tucked: [] };
      scene.boxes.push(box);
      boxes.set(member, box);
      claim(member, box);
    }
  };
  for (const member of tree.root.members) place(member);
  connect(tree, scene, placeEnds(tree, scene, place), unmatched);
  return scene;
}

/** For each part, the member with its role, if there is one near its place. */
function counterparts(parts: Member[], members: Member[]): (Member | undefined)[] {
  if (parts.length === members.length) return members;
  let next = 0;
  return parts.map((part, i) => {
    const role = roleOf(part);
    for (let at = next; at < Math.min(members.length, next + 4); at++) {
      if (roleOf(members[at]) !== role) continue;
      next = at + 1;
      return members[at];
    }
    return i ? (i === parts.length - 1 ? members.at(-1) : undefined) : members[0];
  });
}

function connect(
  { nodes, edges }: Tree,
  scene: Scene,
  tucked: Map<number, Set<Box>>,
  unmatched: Set<number>,
): void {
  const { boxOf, hiddenBy } = scene;
  const between = new Map<Box, Map<Box, Arrow>>();
  const join = (producer: number, user: number, output: number) => {
    const from = boxOf[producer];
    const to = boxOf[user];
    if (!from || !to || from === to) return;
    const left = hiddenBy[producer];
    const right = hiddenBy[user];
    // Within a repeat, only the shown instance has arrows.
    if (left && (left === right || contains(left, to.member))) return;
    if (right && contains(right, from.member)) return;
    if (unmatched.has(producer) || unmatched.has(user)) return;
    if (tucked.get(producer)?.has(to) || tucked.get(user)?.has(from)) return;

    const borrowed = Boolean(left || right);
    const leaving = between.get(from) ?? new Map<Box, Arrow>();
    const arrow = leaving.get(to) ?? { from, to, values: new Map(), borrowed };
    if (!leaving.has(to)) {
      scene.arrows.push(arrow);
      between.set(from, leaving.set(to, arrow));
    }
    if (arrow.borrowed && !borrowed) Object.assign(arrow, { borrowed, values: new Map() });
    if (output < 0 || arrow.borrowed !== borrowed) return;
    // In HLO an edge from a tuple doesn't say which element it carries; its user does.
    const node = nodes[user];
    const element = node.op === "get-tuple-element" && node.outputs?.[0];
    const key = element ? `${node.id}` : `${producer}:${output}`;
    arrow.values.set(key, element || nodes[producer]?.outputs?.[output]);
  };
  for (let at = 0; at < edges.length; at += 3) join(edges[at], edges[at + 1], edges[at + 2]);
}
