// What a box says, and the size that it needs for that.

import { count, number, operation, tally, value } from "../format";
import type { GraphNode } from "../messages";
import type { Size } from "./layout";
import { type Group, isGroup, launchCount } from "./members";
import type { Box } from "./scene";

// These operations do most of the arithmetic, so they are drawn to stand out from the rest.
const HEAVY = /^(dot|conv|b?mm|addmm|baddbmm|matmul|linear|einsum|custom-call)(?!ert)|attention/;

const CODE_BUTTON = 42; // pixels

export interface Face extends Size {
  kind: "folded" | "terminal" | "operation" | "heavy" | "effect";
  title: string;
  note: string;
  /** "×12" */
  times?: string;
}

export function times({ kind, members, parallel, steps }: Group): string {
  if (kind !== "repeat") return steps ? count(Number(steps), "step") : "";
  return `×${number(members.length)}${parallel ? " parallel" : ""}`;
}

/** A launch goes by what it does, after any module that holds nothing else. */
export function nameOf({ label, does }: Group): string {
  return does ? label.replace(/[^›]*$/, (last) => (last === label ? does : ` ${does}`)) : label;
}

function folded(group: Group, absorbed: string[], font: string): Face {
  const { operations, kind } = group;
  const label = nameOf(group);
  const launches = launchCount(group);
  const kernel = group.kernel !== undefined;
  // One of Inductor's buffers lists all of its operations, and shares some with its neighbours.
  const names = () => operations.flatMap((node) => operation(node.op).split(", "));
  let content = [launches ? count(launches, "kernel") : count(operations.length, "op")];
  if (kernel) content = [...new Set(names())].filter((name) => name !== "fusion");
  else if (kind === "range") content = tally(names()).split(", ");
  if (kernel && content.every((name) => label.includes(name))) content = [];
  const most = kernel ? (absorbed.length ? 2 : 3) : 1;
  const summary = content.slice(0, most).join(", ") + (content.length > most ? ", …" : "");
  const title = clip(label, kernel ? 48 : 64);
  const heading =
    measure(`${title} ${times(group)}`, `600 12px ${font}`) + (times(group) ? 26 : 12);
  // A short note fits beside the title, which keeps a layer short enough to see whole.
  const short = !kernel && !group.pass;
  const note = short ? summary : [clip(summary, 50), ...absorbed].filter(Boolean).join(" · ");
  const noted = measure(note, `10px ${font}`);
  const width = (short ? heading + noted : Math.max(heading, noted)) + 22;
  const size = { width: width + (kernel ? CODE_BUTTON : 0), height: short || !note ? 22 : 36 };
  return { kind: "folded", title, note, times: times(group), ...size };
}

/** The inputs and outputs that are tucked into a box, by name if they are few. */
export function tuckedIn({ member, tucked }: Box): string[] {
  const named = !isGroup(member) && tucked.length <= 3;
  return ["input", "output"].flatMap((op) => {
    const ends = tucked.filter((end) => end.op === op);
    if (!ends.length) return [];
    const names = ends.map((end) => (end.name ?? op).replace(/.*\.(?=\w+$)/, "")).join(", ");
    return named ? `${op === "output" ? "→ " : ""}${names}` : count(ends.length, op);
  });
}

export function face(box: Box, font: string): Face {
  const { member, tucked } = box;
  const absorbed = tuckedIn(box);
  if (isGroup(member)) return folded(member, absorbed, font);
  const { node, caption, terminal } = member;
  const touched = node.effect && node.ref && `${node.ref}${node.index ?? ""}`;
  const name = touched ? `${verb(node)} ${clip(touched, 32)}` : clip(operation(node.op), 40);
  // A module of one operation goes by the module's name, as its neighbours do.
  const titled =
    !touched && /^[a-z]\w*$/i.test(caption ?? "") && (tucked.length > 0 || member.module);
  const title = terminal ? clip(node.name ?? node.op, 26) : titled ? `${caption}` : name;
  const types = node.outputs ?? [];
  const type = types.length > 1 ? [count(types.length, "value")] : types.map(value);
  if (node.layout) type.splice(0, 1, node.layout);
  if (node.ref) type[0] = `Ref ${type[0]}`;
  const notes = terminal
    ? type
    : [
        node.effect && !touched && "effect",
        caption !== name && (titled ? name : caption),
        ...absorbed,
      ];
  notes.push(node.sharding ?? "");
  const note = clip(notes.filter(Boolean).join(" · "), 36);
  const special = node.effect ? "effect" : HEAVY.test(name) ? "heavy" : "operation";
  const kind = terminal ? "terminal" : special;
  const noteWidth = note ? measure(note, `10px ${font}`) + 6 : 0;
  const width =
    measure(title, `${kind === "heavy" ? 600 : 400} 12px ${font}`) +
    noteWidth +
    22 +
    (node.layout ? CODE_BUTTON : 0);
  return { kind, title, note, width: Math.max(44, width), height: 22 };
}

/** A swap whose old value is used, and Pallas's own operations, keep their names. */
function verb({ op, effect, outputs }: GraphNode): string {
  if (op === "swap") return outputs?.length ? op : "write";
  return op === "get" || op === "addupdate" ? (effect as string) : op;
}

const canvas = document.createElement("canvas").getContext("2d");

export function measure(text: string, font: string): number {
  if (!canvas) return text.length * 7;
  canvas.font = font;
  return Math.ceil(canvas.measureText(text).width);
}

/** Keeps the end, which is the telling part of `model.transformer.h[0].ln_1.weight`. */
function clip(text: string, most: number): string {
  return text.length > most ? `…${text.slice(1 - most)}` : text;
}
