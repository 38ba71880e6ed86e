// What is visible for a given set of open groups: boxes, frames, and the arrows between boxes.

import type { GraphNode, Value } from "../wire";
import { type Group, isGroup, type Leaf, type Member, type Tree } from "./tree";

const FEW_ENDS = 12; // up to this many inputs and outputs are all drawn
const FAMILY = 4; // more than this many under one name are parameters, and tuck into boxes

export interface Box {
  member: Member;
  /** The inputs, constants and outputs that it mentions, in place of their own boxes. */
  tucked: GraphNode[];
}

export interface Arrow {
  from: Box;
  to: Box;
  /** With none, it only orders two effects. */
  values: Map<string, Value | undefined>;
}

export interface Scene {
  boxes: Box[];
  /** Open groups, outermost first. */
  frames: Group[];
  arrows: Arrow[];
}

export function buildScene(tree: Tree, open: Set<Group>): Scene {
  const boxes: Box[] = [];
  const frames: Group[] = [];
  const boxOf = new Map<number, Box>();
  const claim = (member: Member, box: Box) => {
    if (isGroup(member)) for (const inner of member.members) claim(inner, box);
    else boxOf.set(member.node.id, box);
  };
  const place = (member: Member) => {
    if (isGroup(member) && open.has(member)) {
      frames.push(member);
      member.members.forEach(place);
    } else {
      const box = { member, tucked: [] };
      boxes.push(box);
      claim(member, box);
    }
  };
  tree.root.members.forEach(place);

  const nodes = new Map([...tree.leaves].map(([id, leaf]) => [id, leaf.node]));
  for (const end of tree.ends) nodes.set(end.id, end);
  const hidden = placeEnds(tree, nodes, boxOf, place);

  const arrows: Arrow[] = [];
  const between = new Map<Box, Map<Box, Arrow>>();
  for (const node of nodes.values()) {
    for (const [producer, output] of sources(node)) {
      const [from, to] = [boxOf.get(producer), boxOf.get(node.id)];
      if (!from || !to || from === to) continue;
      if (hidden.get(producer)?.has(to) || hidden.get(node.id)?.has(from)) continue;
      const leaving = between.get(from) ?? new Map<Box, Arrow>();
      const arrow = leaving.get(to) ?? { from, to, values: new Map() };
      if (!leaving.has(to)) arrows.push(arrow);
      between.set(from, leaving.set(to, arrow));
      if (output === undefined) continue;
      // In HLO an edge from a tuple doesn't say which element it carries; its user does.
      const element = node.op === "get-tuple-element" && node.outputs?.[0];
      const key = element ? `${node.id}` : `${producer}:${output}`;
      arrow.values.set(key, element || nodes.get(producer)?.outputs?.[output]);
    }
  }
  return { boxes, frames, arrows };
}

function sources({ inputs = [], after = [] }: GraphNode): [node: number, output?: number][] {
  return [...inputs, ...after.map((id): [number] => [id])];
}

/** Draws or tucks each input, constant and output. Returns the boxes that each is tucked into. */
function placeEnds(
  tree: Tree,
  nodes: Map<number, GraphNode>,
  boxOf: Map<number, Box>,
  place: (leaf: Leaf) => void,
): Map<number, Set<Box>> {
  const neighbours = new Map(tree.ends.map((end) => [end.id, new Set<Box>()]));
  for (const node of nodes.values()) {
    for (const [producer] of sources(node)) {
      const [from, to] = [boxOf.get(producer), boxOf.get(node.id)];
      if (to) neighbours.get(producer)?.add(to);
      if (from) neighbours.get(node.id)?.add(from);
    }
  }
  const minor = minorEnds(tree.ends);
  const hidden = new Map<number, Set<Box>>();
  for (const end of tree.ends) {
    const beside = [...(neighbours.get(end.id) ?? [])];
    const absorbs = (box: Box) => end.op !== "constant" || isGroup(box.member);
    const absorbing = new Set(minor.has(end) ? beside.filter(absorbs) : []);
    for (const { tucked } of absorbing) tucked.push(end);
    hidden.set(end.id, absorbing);
    const drawn = beside.filter((box) => !absorbing.has(box));
    if (minor.has(end) && !drawn.length) continue;
    const local = minor.has(end) || end.group;
    place({ node: end, parent: (local && commonGroup(drawn)) || tree.root });
  }
  return hidden;
}

/** Constants, and the leaves of a big pytree or module: `x` matters more than one of 72 weights. */
function minorEnds(ends: GraphNode[]): Set<GraphNode> {
  const family = (end: GraphNode) => `${end.op} ${end.name?.split(/_?[\d[.]/)[0]}`;
  const sizes = new Map<string, number>();
  for (const end of ends) sizes.set(family(end), (sizes.get(family(end)) ?? 0) + 1);
  const isMinor = (end: GraphNode) =>
    end.op === "constant" ||
    (!end.layout && !end.ref && ends.length > FEW_ENDS && (sizes.get(family(end)) ?? 0) > FAMILY);
  const minor = ends.filter(isMinor);
  return new Set(ends.length - minor.length > 2 * FEW_ENDS ? ends : minor);
}

function commonGroup(boxes: Box[]): Group | undefined {
  let common = boxes[0]?.member.parent;
  for (const { member } of boxes) {
    while (common && !contains(common, member)) common = common.parent;
  }
  return common;
}

function contains(group: Group, member: Member): boolean {
  return member.parent === group || (member.parent !== undefined && contains(group, member.parent));
}
