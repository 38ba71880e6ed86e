// Finds operations, lines and kernels by operation, name, module, shape or dtype.

import { operation, shortType, value } from "../format";
import { assigned, placesOf, statement, textAt } from "../graph/code";
import type { Links } from "../links";
import type { GraphNode, Kernel, Listing, Stage } from "../messages";
import type { Spot } from "../pane";

export type Query = (text: string) => boolean;

export interface Hit extends Spot {
  /** The module or kernel that it is in. */
  within: string;
  title: string;
  note: string;
  match?: GraphNode;
}

const SHAPE = /[[(]\s*(\d+(?:\s*,\s*\d+)*|)\s*,?\s*[\])]|\b(\d+(?:[x×,]\d+)+)\b/g;
// What comes before a function's name in code, as in `F.softmax` and `jax.nn.gelu`.
const PREFIX =
  /(?<!\S)(?:(?:torch|functional|f|nnx?|jax|jnp|np|numpy|lax|flax|linen|eqx)\.)+(?=[a-z][^\s.]*(?:\s|$))/g;
const JOINT = "\0"; // where `LayerNorm` has the underscore of `layer_norm`
const DTYPE = /^(b?f(loat)?|u?int|[ui]|c(omplex)?)\d+$/;

/** Every word must match. A shape or dtype matches as any compiler spells it, and only whole. */
export function parse(raw: string): Query {
  const patterns: string[] = [];
  const typed = raw
    .replace(/(?<=[a-z])(?=[A-Z][a-z])/g, JOINT)
    .toLowerCase()
    .replace(/(?:torch\.)?size\((\[.*?\])\)/g, "$1")
    .replace(PREFIX, "");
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
      // `h[3]` is `h.3` in a state dict, and `h[*]` stands for every layer.
      const escaped = (c: string) => (c === JOINT ? "_?" : c.charCodeAt(0) < 128 ? `\\${c}` : c);
      const either = (n: string) => `(?:\\.${n}(?!\\d)|\\[${n}\\])`;
      patterns.push(
        word.replace(/\[(\d+|\*)\]|\.(\d+)|\W/g, (c, a, b) =>
          (a ?? b) ? either(a === "*" ? "\\d+" : (a ?? b)) : escaped(c),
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

/** Returns more words for these operations: their modules' classes, and the innermost's path. */
function implied(ops: string[], origins: number[], links: Links): string {
  const chains = [...new Set(origins.map((id) => links.modules(id)))];
  const words = chains.flatMap((chain) => [chain.at(-1)?.[0], ...chain.map(([, kind]) => kind)]);
  if (ops.some((op) => op.includes("attention"))) words.push("softmax");
  return words.join(" ");
}

export function inStage(stage: Stage, query: Query, links: Links): Hit[] {
  const { trace } = links;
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
      words.push(implied([node.op], node.origins ?? [], links));
      return `${words.join(" ").replace(/\.?\[(\d+)\]/g, ".$1")} ${types(node)}`;
    });
  });
  const named = nodes.filter((_, i) => query(texts[i]));
  const heading = (node: GraphNode) =>
    named.length ? (node.group?.join(" › ") ?? "") : lineOf(node, links);
  const terminals = new Set(stage.terminals);
  const modules = new Map<string, Hit[]>();
  for (const node of named.length ? named : byLine(stage.nodes, query, links)) {
    const within = heading(node);
    const title = terminals.has(node) ? (node.name ?? node.op) : operation(node.op);
    const hits = modules.get(within) ?? [];
    hits.push({
      node: node.id,
      match: node,
      line: node.text_line,
      within,
      title,
      note: types(node),
    });
    modules.set(within, hits);
  }
  return [...modules.values()].flat();
}

function lineOf(node: GraphNode, { trace }: Links): string {
  const place = placesOf(node, trace).at(-1);
  return place ? textAt(place, trace).trim() : "";
}

/** A function such as `jax.nn.softmax` leaves no trace but the line that calls it. */
function byLine(nodes: GraphNode[], query: Query, links: Links): GraphNode[] {
  const found = nodes.filter(
    (node) => node.origins && query(`${lineOf(node, links)} ${types(node)}`),
  );
  // The layers that the line calls have names of their own.
  const depth = ({ origins = [] }: GraphNode) => links.modules(origins[0]).length;
  const least = new Map<string, number>();
  for (const node of found) {
    const line = lineOf(node, links);
    least.set(line, Math.min(least.get(line) ?? Infinity, depth(node)));
  }
  return found.filter((node) => depth(node) === least.get(lineOf(node, links)));
}

export function inKernels(kernels: Kernel[], query: Query, links: Links): Hit[] {
  return kernels.flatMap((each, kernel) => {
    const { name, ops, language, origins } = each;
    const whole = query(`${name} ${ops.join(" ")} ${implied(ops, origins, links)}`);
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
