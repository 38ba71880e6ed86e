// What compiling a Triton kernel tells: the table of its candidates, and the badges on its lines.

import { button, el, prose } from "./dom";
import { count, number, percent, sharedBytes } from "./format";
import type { Access, Config, Configs } from "./messages";
import type { Pane } from "./pane";

const ROW = 22; // pixels
const HEADINGS = [
  ["Occupancy", "The share of a core's warps that this kernel can keep resident"],
  ["Limited by", "What leaves room for the fewest blocks on a core"],
  ["Regs", "Registers per thread"],
  ["Spills", "Registers spilled to memory"],
  ["Shared", "Shared memory per block"],
  ["Grid", "Programs"],
  ["", ""],
];

/** `onChoose` gets a row, and the stage to open if there is one. */
export function configsPane(
  { note, names, rows }: Configs,
  onChoose: (row: number, stage?: string) => void,
): Pane & { mark(row: number | null): void } {
  const lines = rows.map(([values, config], at) => {
    const stages = Object.keys(config.stages).filter((name) => /ptx|sass|amdgcn/.test(name));
    const opens = stages.map((stage) => button(stage, () => onChoose(at, stage)));
    const cells = [...values, ...figures(config), el("span", "kx-config-stages", ...opens)];
    const line = el("tr", config.problem ? "kx-unfit" : "", ...cells.map((c) => el("td", "", c)));
    line.title = config.problem ?? limits(config);
    line.onclick = ({ target }) => target instanceof HTMLButtonElement || onChoose(at, stages[0]);
    return line;
  });
  const headings = [...names.map((name) => [name.replace(/^num_/, ""), name]), ...HEADINGS];
  const head = headings.map(([text, title]) => Object.assign(el("th", "", text), { title }));
  const table = el("table", "", el("thead", "", el("tr", "", ...head)), el("tbody", "", ...lines));
  const problems = rows.flatMap(([, { label, problem }]) =>
    problem ? el("p", "", el("b", "kx-alarm", label), ": ", ...prose(problem)) : [],
  );
  return {
    el: el(
      "div",
      "kx-config-table",
      table,
      el("p", "", `Click a row to see its code. ${note}`),
      ...problems,
    ),
    height: () => (rows.length + 2 + 2 * problems.length + (note ? 2 : 1)) * ROW,
    status: () => count(rows.length, "configuration"),
    mark: (row) => {
      for (const [at, line] of lines.entries()) line.ariaCurrent = at === row ? "true" : null;
    },
  };
}

/** Returns a tag that says whether tensor cores are used, for a kernel with a product. */
export function tensorCores({ tensor_cores, products }: Config): HTMLElement | null {
  const reasons = products.flatMap(({ line, reason }) => (reason ? `Line ${line}: ${reason}` : []));
  if (!tensor_cores && !reasons.length) return null;
  const used = [...new Set(products.flatMap(({ instruction }) => instruction ?? []))].join(", ");
  const text = tensor_cores ? `tensor cores${used && `: ${used}`}` : "no tensor cores";
  const tag = el("span", `kx-tag ${reasons.length ? "kx-poor" : "kx-good"}`, text);
  return Object.assign(tag, { title: reasons.join("\n") });
}

/** Returns, for each line that has a load, a store or a product, a function to draw its badges. */
export function badges(config: Config | null): Map<number, () => HTMLElement[]> {
  const found = new Map<number, [text: string, style: string, title: string][]>();
  const add = (line: number | null, ...badge: [string, string, string]) => {
    if (line) found.set(line, [...(found.get(line) ?? []), badge]);
  };
  for (const access of config?.accesses ?? []) {
    const { line, width, via, coalesced } = access;
    const size = width ? `${width} B` : via === "TMA" ? via : "? B";
    const [mark, style] = coalesced
      ? ["", "kx-good"]
      : coalesced === null
        ? [" ?", ""]
        : [" !", "kx-bad"];
    add(line, size + mark, style, described(access));
  }
  for (const { line, instruction, reason } of config?.products ?? []) {
    const title = reason ?? `This product runs on tensor cores, as ${instruction}.`;
    add(line, instruction ? "TC" : "no TC", instruction ? "kx-good" : "kx-poor", title);
  }
  const draw = ([text, style, title]: string[]) =>
    Object.assign(el("span", `kx-tag kx-badge ${style}`, text), { title });
  return new Map([...found].map(([line, all]) => [line, () => all.map(draw)]));
}

function described({ kind, buffer, width, via, coalesced, reason }: Access): string {
  const what = `${kind}${buffer ? ` of ${buffer}` : ""}${via ? `, by ${via}` : ""}`;
  const size = width ? `: ${count(width, "byte")} for each instruction` : "";
  const verdict = coalesced === null ? "It may not be" : coalesced ? "It is" : "It isn't";
  return `${what}${size}\n${verdict} coalesced. ${reason}`;
}

function figures(config: Config): (HTMLElement | string)[] {
  const { occupancy, problem, resources, launch } = config;
  const gauge = el("span", "kx-gauge");
  gauge.style.setProperty("--kx-share", percent(occupancy ?? 0));
  const unfit = problem && el("b", "kx-alarm", resources ? "can't launch" : "can't compile");
  const shared = resources?.shared_bytes ?? 0;
  return [
    unfit || (occupancy === null ? "unknown" : el("span", "kx-filled", gauge, percent(occupancy))),
    config.limited_by ?? "",
    `${resources?.registers ?? ""}`,
    el("span", resources?.spills ? "kx-spill" : "", `${resources?.spills ?? ""}`),
    resources ? sharedBytes(shared) : "",
    launch?.grid.join("×") ?? "",
  ];
}

function limits(config: Config): string {
  const each = Object.entries(config.limits).map(([name, n]) => `${number(n)} by ${name}`);
  return each.length ? `Blocks that a core has room for: ${each.join(", ")}` : "";
}
