// What a box says: its label, its size, and the details that a click shows.

import { el } from "../dom";
import { bytes, count, number, operation, tally, value } from "../format";
import type { Links } from "../links";
import type { GraphNode } from "../wire";
import type { Box } from "./scene";
import { isGroup, launchesIn, type Tree } from "./tree";

// Where the arithmetic usually is, so these stand out from the reshapes around them.
const HEAVY = /^(dot|conv|b?mm|addmm|baddbmm|matmul|linear|einsum|custom-call)(?!ert)|attention/;

const CODE_BUTTON = 42; // pixels

export interface Face {
  kind: "folded" | "terminal" | "operation" | "heavy" | "effect";
  title: string;
  note: string;
  width: number;
  height: number;
}

export function face({ member, tucked }: Box, tree: Tree, font: string): Face {
  const named = !isGroup(member) && tucked.length <= 3;
  const absorbed = ["input", "output"].flatMap((op) => {
    const ends = tucked.filter((end) => end.op === op);
    if (!ends.length) return [];
    const names = ends.map((end) => (end.name ?? op).replace(/.*\.(?=\w+$)/, "")).join(", ");
    return named ? `${op === "output" ? "→ " : ""}${names}` : count(ends.length, op);
  });
  if (isGroup(member)) {
    const { label, operations, automatic } = member;
    const launches = launchesIn(member).length;
    const kernel = member.kernel !== undefined;
    // One of Inductor's buffers lists all of its operations, and shares some with its neighbours.
    const names = () => operations.flatMap((node) => operation(node.op).split(", "));
    let content = [launches ? count(launches, "kernel") : count(operations.length, "op")];
    if (kernel) content = [...new Set(names())].filter((name) => name !== "fusion");
    else if (automatic) content = tally(names()).split(", ");
    if (kernel && content.length === 1 && label.includes(content[0])) content = [];
    const most = kernel && absorbed.length === 0 ? 5 : 2;
    const summary = content.slice(0, most).join(", ") + (content.length > most ? ", …" : "");
    const title = kernel ? clipMiddle(label, 36) : clip(label, 36);
    const note = [clipMiddle(summary, 50), ...absorbed].filter(Boolean).join(" · ");
    const width = Math.max(measure(title, `600 12px ${font}`) + 16, measure(note, `10px ${font}`));
    const room = kernel ? 26 + CODE_BUTTON : 26;
    return { kind: "folded", title, note, width: Math.max(110, width + room), height: 36 };
  }
  const { node, caption } = member;
  const terminal = tree.terminals.has(node);
  const touched = node.effect && node.ref && `${node.ref}${node.index ?? ""}`;
  const name = touched ? `${verb(node)} ${clip(touched, 32)}` : clip(operation(node.op), 40);
  const title = terminal ? clip(node.name ?? node.op, 26) : name;
  const types = node.outputs ?? [];
  const type = types.length > 1 ? [count(types.length, "value")] : types.map(value);
  if (node.layout) type.splice(0, 1, node.layout);
  if (node.ref) type[0] = `Ref ${type[0]}`;
  const notes = terminal ? type : [node.effect && !touched && "effect", caption, ...absorbed];
  notes.push(node.sharding ?? "");
  const note = clip(notes.filter(Boolean).join(" · "), 36);
  const special = node.effect ? "effect" : HEAVY.test(title) ? "heavy" : "operation";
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

export function details(node: GraphNode, tree: Tree, links: Links): HTMLElement {
  const inputs = (node.inputs ?? []).slice(0, 24).map(([id, output]) => {
    const producer = tree.leaves.get(id)?.node ?? tree.ends.find((end) => end.id === id);
    const type = producer?.outputs?.[output];
    return `${producer?.name ?? ""} ${type ? value(type) : ""}`.trim();
  });
  const more = (node.inputs?.length ?? 0) - inputs.length;
  const facts: [string, string][] = [
    ["in", [...inputs, ...(more ? [`and ${more} more`] : [])].join("\n")],
    ["out", (node.outputs ?? []).map(value).join("\n")],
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

const canvas = document.createElement("canvas").getContext("2d");

export function measure(text: string, font: string): number {
  if (!canvas) return text.length * 7;
  canvas.font = font;
  return Math.ceil(canvas.measureText(text).width);
}

/** A kernel's name starts with its kind and ends with its number. */
function clipMiddle(text: string, most: number): string {
  return text.length > most ? `${text.slice(0, most - 9)}…${text.slice(-8)}` : text;
}

/** Keeps the end, which is the telling part of `model.transformer.h[0].ln_1.weight`. */
function clip(text: string, most: number): string {
  return text.length > most ? `…${text.slice(1 - most)}` : text;
}
