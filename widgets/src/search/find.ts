// Finds operations, lines and kernels by operation, name, shape or dtype.

import { operation, shortType, value } from "../format";
import { assigned, placesOf, statement } from "../graph/code";
import type { GraphNode, Kernel, Listing, Stage, Trace } from "../messages";
import type { Spot } from "../pane";

export type Query = (text: string) => boolean;

export interface Hit extends Spot {
  /** The module or kernel that it is in. */
  within: string;
  title: string;
  note: string;
}

const SHAPE = /[[(]\s*(\d+(?:\s*,\s*\d+)*|)\s*,?\s*[\])]|\b(\d+(?:[x×,]\d+)+)\b/g;
const DTYPE = /^(b?f(loat)?|u?int|[ui]|c(omplex)?)\d+$/;

/** Every word must match. A shape or dtype matches as any compiler spells it, and only whole. */
export function parse(raw: string): Query {
  const patterns: string[] = [];
  const typed = raw
    .toLowerCase()
    .replace(/(?:torch\.)?size\((\[.*?\])\)/g, "$1")
    .replace(/(?<!\S)(?:torch|jnp|np|jax\.numpy|jax\.lax|lax)\.(?=\w+(?:\s|$))/g, "");
  const words = typed.replace(SHAPE, (all, bracketed, bare, at: number) => {
    const before = typed.slice(0, at).split(/\s/).at(-1) ?? "";
    if (before && !DTYPE.test(before) && before !== "bool") return all; // as in `h[3]`
    const sizes = (bracketed ?? bare).match(/\d+/g)?.join("[,x] ?") ?? "";
    patterns.push(`(?:[[(]${sizes},?[\\])]|<${sizes}x[a-z])`);
    return " ";
  });
  for (const word of words.split(/\s+/).filter(Boolean)) {
    if (DTYPE.test(word)) {
      const [, kind, bits] = shortType(word).match(/(\D+)(\d+)/) ?? [];
      const long = { f: "float", bf: "bfloat", i: "int|s", u: "uint|ui", c: "complex" }[kind];
      patterns.push(`(?<![a-wyz])(?:${kind}|${long})${bits}(?!\\d)`);
    } else {
      // `h[3]` is `h.3` in a state dict.
      const escaped = (c: string) => (c.charCodeAt(0) < 128 ? `\\${c}` : c);
      const either = (n: string) => `(?:\\.${n}(?!\\d)|\\[${n}\\])`;
      patterns.push(
        word.replace(/\[(\d+)\]|\.(\d+)|\W/g, (c, a, b) =>
          (a ?? b) ? either(a ?? b) : escaped(c),
        ),
      );
    }
  }
  const all = patterns.map((pattern) => new RegExp(pattern, "i"));
  return (text) => all.every((pattern) => pattern.test(text));
}

const indexes = new WeakMap<Listing, string[]>();

function indexed(listing: Listing, make: () => string[]): string[] {
  if (!indexes.has(listing)) indexes.set(listing, make());
  return indexes.get(listing) as string[];
}

const types = (node: GraphNode) => (node.outputs ?? []).map(value).join(" ");

export function inStage(stage: Stage, query: Query, trace: Trace): Hit[] {
  if (!stage.nodes.length) return inText(stage, query, "");
  const nodes = [...stage.nodes, ...stage.terminals];
  const texts = indexed(stage, () => {
    const names = new Set(stage.nodes.map(({ name }) => name));
    const variables = new Map<string, string>();
    return nodes.map((node) => {
      if (node.op === "output" && names.has(node.name)) return ""; // its operation is the match
      const place = placesOf(node, trace).at(-1);
      if (place && !variables.has(`${place}`)) {
        variables.set(`${place}`, assigned(statement(place, trace), trace) ?? "");
      }
      const words = [node.op, node.name, node.group?.join("."), variables.get(`${place}`)];
      return `${words.join(" ").replace(/\.?\[(\d+)\]/g, ".$1")} ${types(node)}`;
    });
  });
  const modules = new Map<string, Hit[]>();
  for (const [i, node] of nodes.entries()) {
    if (!query(texts[i])) continue;
    const within = node.group?.join(" › ") ?? "";
    const title = i < stage.nodes.length ? operation(node.op) : (node.name ?? node.op);
    const hits = modules.get(within) ?? [];
    hits.push({ node: node.id, line: node.text_line, within, title, note: types(node) });
    modules.set(within, hits);
  }
  return [...modules.values()].flat();
}

export function inKernels(kernels: Kernel[], query: Query): Hit[] {
  return kernels.flatMap((each, kernel) => {
    const { name, ops, language } = each;
    const whole = query(`${name} ${ops.join(" ")}`);
    const stages = Object.entries(each.stages).flatMap(([stage, listing]) =>
      (listing ? inText(listing, query, `${name} › ${stage}`) : []).map((h) => ({ ...h, stage })),
    );
    const named = whole ? [{ within: name, title: name, note: language }] : [];
    return [...named, ...inText(each, query, name), ...stages].map((hit) => ({ ...hit, kernel }));
  });
}

function inText(listing: Listing, query: Query, within: string): Hit[] {
  const hits: Hit[] = [];
  for (const [i, text] of indexed(listing, () => listing.text.split("\n")).entries()) {
    if (!query(text)) continue;
    hits.push({ line: i + 1, within, title: text.trim().slice(0, 200), note: `${i + 1}` });
  }
  return hits;
}
