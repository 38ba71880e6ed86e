// Measures and lays out a scene, and chooses which groups are open at first.

import { type Face, face, measure, nameOf, times } from "./boxes";
import { framesAround } from "./ends";
import type { Layout, Layouter, Rect, Size, Sketch } from "./layout";
import { type Group, isGroup, type Member, operationsOf } from "./members";
import { BUDGET } from "./ranges";
import { stem } from "./repeats";
import { type Box, buildScene, type Folding, type Frame, type Scene } from "./scene";
import { SMALL, type Tree } from "./tree";

const TITLE = 17; // pixels
const STEPPER = 96;
const BARE = 4; // with fewer boxes, a view says nothing, so more opens even if it won't fit
const TELLING = 1 / 8; // a group with less than this share of the operations starts folded
const MAIN = 1 / 2; // one with more than this is the model, which opens even if it won't fit
const TRIES = 12;
export const LEGIBLE = 0.8; // the smallest scale at which the first view opens another group
export const READABLE = 0.72; // the same for a layer, which is what a model is known by

export interface Picture {
  scene: Scene;
  faces: Face[];
  layout: Layout;
}

export async function compose(scene: Scene, layouter: Layouter, font: string): Promise<Picture> {
  const faces = scene.boxes.map((box) => face(box, font));
  return { scene, faces, layout: await layouter.arrange(sketch(scene, faces, font)) };
}

/** Opens the largest groups, and alike siblings together, for as long as the whole stays legible. */
export async function firstPicture(
  tree: Tree,
  folding: Folding,
  draw: (scene: Scene) => Promise<Picture>,
  scale: (size: Size) => number,
): Promise<Picture> {
  const { open } = folding;
  const all = tree.root.operations.length;
  // Kernels start folded: what passes between them is the point of their graph.
  const openable = (member: Member): member is Group =>
    isGroup(member) && member.kernel === undefined;
  const openAll = (group: Group): void => {
    open.add(group);
    group.members.filter(openable).forEach(openAll);
  };
  if (all <= SMALL) {
    openAll(tree.root);
    const whole = await draw(buildScene(tree, folding));
    // One reads down a graph, so it may be too tall, but not too wide.
    if (scale({ width: whole.layout.width, height: 1 }) >= READABLE) return whole;
    open.clear();
  }

  const weight = (box: Box) =>
    framesAround(box).reduce(
      (n, { group, instance }) => n * (instance ? group.members.length : 1),
      (box.member as Group).operations.length,
    );
  const refused = new Set<Member>();
  let scene = buildScene(tree, folding);
  let picture: Picture | undefined;
  for (let tries = 0; tries < TRIES; tries++) {
    const bare = scene.boxes.filter(({ member }) => operationsOf(member).length).length < BARE;
    const candidates = scene.boxes.filter(
      (box) =>
        openable(box.member) &&
        !refused.has(box.member) &&
        (bare ||
          (weight(box) >= TELLING * all &&
            !(box.member.kind === "range" || box.member.kind === "line"))),
    );
    if (!candidates.length) break;
    const first = candidates.find(({ member }) => (member as Group).pass);
    const largest = first ?? candidates.reduce((a, b) => (weight(b) > weight(a) ? b : a));
    // The passes mirror each other, so a group opens in both or neither. Only a layer is worth
    // seeing in the forward pass alone.
    const name = ({ member }: Box) => isGroup(member) && `${member.kind} ${stem(member.label)}`;
    const alike = scene.boxes
      .filter((box) => name(box) === name(largest))
      .map(({ member }) => member)
      .filter(openable);
    if (alike[0].kind === "repeat") alike.splice(1);
    for (const group of alike) open.add(group);
    const next = buildScene(tree, folding);
    const within = next.boxes.length <= BUDGET + (bare ? BARE : 0);
    const main = weight(largest) > MAIN * all && !framesAround(largest).some((f) => f.instance);
    const drawn = within && !bare && !main ? await draw(next) : undefined;
    const least = alike[0].kind === "repeat" ? READABLE : LEGIBLE;
    if (within && (!drawn || scale(drawn.layout) >= least)) [scene, picture] = [next, drawn];
    else for (const group of alike) refused.add(group) && open.delete(group);
  }
  return picture ?? draw(scene);
}

/** The part to show of a picture that is too big for its pane: a layer, or else its first box. */
export function heart({ scene, layout }: Picture): Rect {
  const layer = scene.frames.findIndex(({ instance }) => instance);
  const first = scene.boxes.findIndex(({ origins }) => origins.length);
  return layout.frames[layer] ?? layout.boxes[Math.max(0, first)];
}

function sketch({ boxes, frames, arrows }: Scene, faces: Face[], font: string): Sketch {
  const frameAt = new Map<Frame | undefined, number>(frames.map((frame, i) => [frame, i]));
  const index = new Map(boxes.map((box, i) => [box, i]));
  return {
    boxes: boxes.map(({ member, within }, i) => ({
      width: faces[i].width,
      height: faces[i].height,
      frame: frameAt.get(within) ?? -1,
      folded: isGroup(member),
    })),
    frames: frames.map(({ group, within }) => {
      const frame = frameAt.get(within) ?? -1;
      if (group.kind === "passes") return { frame, flow: "across", width: 0, height: 0 };
      const title = Math.min(400, measure(`${nameOf(group)} ${times(group)}`, `600 11px ${font}`));
      const buttons = group.kind === "repeat" ? STEPPER : group.kernel === undefined ? 0 : 44;
      const width = title + buttons + (group.pass ? 40 : 28);
      return { frame, flow: group.pass === "backward" ? "up" : "down", width, height: TITLE };
    }),
    arrows: arrows.map(({ from, to }) => ({
      from: index.get(from) as number,
      to: index.get(to) as number,
    })),
  };
}
