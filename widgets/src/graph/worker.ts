// Lays out a scene in a web worker, so that no graph can freeze the notebook. Each frame is laid
// out alone and then is one box in its parent, so opening a group redoes only the frames around it.

import { arcs } from "./lanes";
import type { Layout, Point, Rect, Size, Sketch } from "./layout";
import { arrangeLevel, type Level, OUTSIDE, type Wire } from "./level";

const PADDING = 9;
const MARGIN = 12;
const GUTTER = 30; // between passes
const ARC_ROOM = 44;

/** A box, a frame or the whole scene. Its place is within its parent until the last step. */
interface Item extends Rect {
  chain: Item[]; // from the scene down to itself
  members: Item[];
  folded: boolean;
  across: boolean;
  up: boolean;
  wires: Map<string, Wire & { points?: Point[] }>;
}

type Step = [frame: Item, wire: Wire & { points?: Point[] }];

const levels = new Map<string, Level>();

function arrange(sketch: Sketch): Layout {
  const item = (parent: Item | null, { width, height }: Size, more: Partial<Item> = {}): Item => {
    const made: Item = {
      ...{ x: 0, y: 0, width, height, chain: [], members: [], wires: new Map() },
      ...{ folded: false, across: false, up: parent?.up ?? false, ...more },
    };
    made.chain = [...(parent?.chain ?? []), made];
    parent?.members.push(made);
    return made;
  };
  const scene = item(null, { width: 0, height: 3 });
  const frames: Item[] = [];
  const boxes: Item[] = [];
  // Items are made in their boxes' order, the program's, which decides what is first in a cycle.
  const frameAt = (i: number): Item => {
    if (i < 0) return scene;
    const { frame, flow, ...title } = sketch.frames[i];
    const turned = flow === "up" ? { up: true } : {};
    frames[i] ??= item(frameAt(frame), title, { across: flow === "across", ...turned });
    return frames[i];
  };
  for (const box of sketch.boxes) boxes.push(item(frameAt(box.frame), box, { folded: box.folded }));

  const meetings = sketch.arrows.map(({ from, to }) => {
    const [a, b] = [boxes[from].chain, boxes[to].chain];
    const depth = a.findIndex((each, i) => each !== b[i]);
    const frame = a[depth - 1];
    const step = wire(frame, a[depth], b[depth], from);
    return { from, step, out: a.slice(depth), into: b.slice(depth) };
  });
  const roomy = new Set<Item>();
  for (const frame of [scene, ...frames]) {
    const folded = frame.members.map((member) => member.folded);
    const aside = new Set(arcs([...frame.wires.values()], folded));
    if (aside.size && !frame.across) roomy.add(frame);
    for (const [key, each] of frame.wires) {
      if (aside.has(each) || frame.across) frame.wires.delete(key);
    }
  }
  const routes = meetings.map(({ from, step, out, into }): Step[] | null => {
    const turns = (chain: Item[]) => chain.some((each) => each.up !== step[0].up);
    if (!step[0].wires.has(name(step[1])) || turns(out) || turns(into)) return null;
    const leaving = out.slice(1).map((each, i) => wire(out[i], each, null, from));
    const entering = into.slice(1).map((each, i) => wire(into[i], null, each, from));
    return [...leaving.reverse(), step, ...entering];
  });

  measure(scene, roomy);
  const settle = (frame: Item) => {
    for (const member of frame.members) {
      member.x += frame.x;
      member.y += frame.y;
      settle(member);
    }
  };
  settle(scene);
  const rect = ({ x, y, width, height }: Item): Rect => ({ x, y, width, height });
  const points = ([frame, { points = [] }]: Step) =>
    points.map(({ x, y }) => ({ x: x + frame.x, y: y + frame.y }));
  return {
    ...rect(scene),
    boxes: boxes.map(rect),
    frames: frames.map(rect),
    arrows: routes.map((steps) => steps?.flatMap(points) ?? null),
  };
}

const name = ({ from, to, value }: Wire) => `${from} ${to} ${value}`;

/** Arrows that carry one value between the same members share a wire. */
function wire(frame: Item, from: Item | null, to: Item | null, value: number): Step {
  const index = (member: Item | null) => (member ? frame.members.indexOf(member) : OUTSIDE);
  const made = { from: index(from), to: index(to), value };
  if (!frame.wires.has(name(made))) frame.wires.set(name(made), made);
  return [frame, frame.wires.get(name(made)) ?? made];
}

/** Sizes a frame, which comes with its title's size, and places its members and wires within it. */
function measure(frame: Item, roomy: Set<Item>): void {
  if (!frame.members.length) return;
  for (const member of frame.members) measure(member, roomy);
  const wires = [...frame.wires.values()];
  const port = (at: number, value: number, side: "from" | "to") => {
    const inner = [...(frame.members[at]?.wires.values() ?? [])];
    const crossing = inner.find((each) => each[side] === OUTSIDE && each.value === value);
    return crossing?.points?.at(side === "from" ? 0 : -1)?.x;
  };
  // Values are numbered afresh, so that a frame's layout is reused whatever opens elsewhere.
  const values = wires.map(({ value }) => value);
  const plain = wires.map(({ from, to, value }) => ({
    ...{ from, to, value: values.indexOf(value) },
    ...{ exit: port(from, value, "to"), entry: port(to, value, "from") },
  }));
  const sizes = frame.members.map(({ width, height }) => ({ width, height }));
  const level = frame.across ? sideBySide(sizes, plain) : cached(sizes, plain);

  const padding = frame.chain.length === 1 ? MARGIN : frame.across ? 0 : PADDING;
  const content = level.width + (roomy.has(frame) ? ARC_ROOM : 0);
  const title = frame.height;
  frame.width = Math.ceil(Math.max(frame.width, content + 2 * padding));
  frame.height = title + level.height + (frame.across ? 0 : 3);
  const left = Math.round((frame.width - content) / 2);
  const place = ({ x, y }: Point, height = 0) => ({
    x: Math.round(x + left),
    y: title + (frame.up ? level.height - y - height : y),
  });
  for (const [i, member] of frame.members.entries()) {
    Object.assign(member, place(level.members[i], member.height));
  }
  for (const [i, each] of wires.entries()) each.points = level.wires[i].map((p) => place(p));
}

function cached(sizes: Size[], wires: Wire[]): Level {
  const key = JSON.stringify([sizes, wires]);
  if (!levels.has(key)) levels.set(key, arrangeLevel(sizes, wires));
  return levels.get(key) as Level;
}

/** Lays out passes as columns whose bottoms line up, where forward turns into backward. */
function sideBySide(sizes: Size[], wires: Wire[]): Level {
  const height = Math.max(...sizes.map((size) => size.height));
  let x = -GUTTER;
  const members = sizes.map((size) => {
    x += GUTTER + size.width;
    return { x: x - size.width, y: height - size.height };
  });
  const straight = ({ from, to, exit = 0, entry = 0 }: Wire) => [
    from === OUTSIDE
      ? { x: members[to].x + entry, y: 0 }
      : { x: members[from].x + exit, y: height },
  ];
  return { width: x, height, members, wires: wires.map(straight) };
}

self.onmessage = (event: MessageEvent<Sketch>) => self.postMessage(arrange(event.data));
