// Draws each input, constant and output beside what uses it, or tucks it into that box.

import type { GraphNode, Trace } from "../messages";
import { isCut } from "../scope";
import { isGroup, type Leaf } from "./members";
import type { Box, Frame, Scene } from "./scene";
import type { Tree } from "./tree";

const FEW_ENDS = 12; // up to this many inputs and outputs are all drawn
const FAMILY = 4; // more than this many under one name are parameters, and tuck into boxes

const minors = new WeakMap<Tree, Set<GraphNode>>();

/** Returns the boxes that each is tucked into. */
export function placeEnds(
  tree: Tree,
  { boxOf, hiddenBy }: Scene,
  place: (leaf: Leaf, within?: Frame) => void,
): Map<number, Set<Box>> {
  const boxesOf = (ids: number[]) => [...new Set(ids.map((id) => boxOf[id]))].filter(Boolean);
  const minor = minors.get(tree) ?? minorEnds(tree);
  minors.set(tree, minor);
  const hidden = new Map<number, Set<Box>>();
  const isShown = ({ id }: GraphNode) => tree.neighbours.get(id)?.some((n) => !hiddenBy[n]);
  const cuts = new Set(tree.ends.filter((end) => isCut(end) && isShown(end)).map(({ op }) => op));
  for (const end of tree.ends) {
    const neighbours = tree.neighbours.get(end.id) ?? [];
    const all = boxesOf(neighbours);
    const shown = boxesOf(neighbours.filter((id) => !hiddenBy[id]));
    const absorbs = (box: Box) => end.op !== "constant" || isGroup(box.member);
    // Another layer's weight, or its link to the rest of the model, which isn't on show.
    const layers = isCut(end)
      ? cuts.has(end.op)
      : /\[\d+\]/.test(end.name ?? "") && end.op === "input";
    const tucks = minor.has(end) || (!shown.length && all.length > 0 && layers);
    const drawn = tucks ? shown.filter((box) => !absorbs(box)) : all;
    const absorbing = new Set(all.filter((box) => !drawn.includes(box)));
    for (const box of shown) if (absorbing.has(box)) box.tucked.push(end);
    hidden.set(end.id, absorbing);
    if (tucks && !drawn.length) continue;
    // Arrows between passes take no part in the layout, so an end stays in its neighbour's pass.
    const pass = framesAround(drawn[0]).find((frame) => frame.group.pass);
    const common = minor.has(end) || end.group ? commonFrame(drawn) : undefined;
    const within = pass && !framesAround({ within: common }).includes(pass) ? pass : common;
    place({ node: end, terminal: true, parent: within?.group }, within);
  }
  return hidden;
}

/** Inductor renames outputs, so they are known by the operation that makes them, and their type. */
export function givenEnds(ends: GraphNode[], nodes: GraphNode[], trace: Trace): Set<GraphNode> {
  const { terminals, nodes: operations } = trace.graph;
  const keys = (end: GraphNode, maker: (id: number) => GraphNode | undefined) =>
    end.op === "output" && trace.framework === "torch"
      ? (maker(end.inputs?.[0][0] ?? -1)?.origins ?? []).map((id) => `${id} ${end.outputs}`)
      : [`${end.op} ${end.name}`];
  const made = new Map(trace.framework === "torch" ? operations.map((n) => [n.id, n]) : []);
  const first = new Set(terminals.flatMap((end) => keys(end, (id) => made.get(id))));
  return new Set(ends.filter((end) => keys(end, (id) => nodes[id]).some((k) => first.has(k))));
}

/** Returns the frames around a box or a frame, innermost first. */
export function framesAround(inner?: { within?: Frame }): Frame[] {
  return inner?.within ? [inner.within, ...framesAround(inner.within)] : [];
}

/** Constants, saved values and the leaves of a big pytree: `x` matters more than one of 72 weights. */
function minorEnds({ ends, given }: Tree): Set<GraphNode> {
  const family = (end: GraphNode) => `${end.op} ${end.name?.split(/_?[\d[.]/)[0]}`;
  const sizes = new Map<string, number>();
  for (const end of ends) sizes.set(family(end), (sizes.get(family(end)) ?? 0) + 1);
  const lesser = (end: GraphNode) => !given.has(end) || (sizes.get(family(end)) ?? 0) > FAMILY;
  const isMinor = (end: GraphNode) =>
    end.op === "constant" || (!end.layout && !end.ref && ends.length > FEW_ENDS && lesser(end));
  const own = ends.filter((end) => !isCut(end));
  const minor = own.filter(isMinor);
  return new Set(own.length - minor.length > 2 * FEW_ENDS ? own : minor);
}

function commonFrame(boxes: Box[]): Frame | undefined {
  const chains = boxes.map(framesAround);
  return chains[0]?.find(
    (frame) => frame.group.kind !== "passes" && chains.every((chain) => chain.includes(frame)),
  );
}
