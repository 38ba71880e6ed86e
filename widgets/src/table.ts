// What is said about a kernel: its row in the table, and the line of facts above its code.

import { el } from "./dom";
import {
  bytes,
  count,
  duration,
  metric,
  operation,
  percent,
  rough,
  sharedBytes,
  tally,
} from "./format";
import type { Links } from "./links";
import type { Config, Kernel, Resources } from "./messages";

interface TableColumn {
  title: string;
  help: string;
  text(kernel: Kernel, links: Links): string;
}

const UNCOUNTED = "not counted among the launches";

// The style sheet drops columns by title as the table narrows.
const COLUMNS: TableColumn[] = [
  { title: "Operations", help: "Fused into it", text: operations },
  { title: "Lines", help: "Of the source", text: (k, links) => links.where(k.origins, true) },
  { title: "Time", help: "Measured, in all of its calls", text: time },
  {
    title: "Estimate",
    help: "Estimated time of all of its calls, with any wait for the host to launch them",
    text: ({ estimated, atLeast }) =>
      atLeast ? `≥${duration(atLeast, 2)}` : estimated ? rough(estimated[0]) : "",
  },
  { title: "FLOPs", help: "Per call", text: (k) => metric(k.flops) },
  { title: "Reads", help: "Per call", text: (k) => bytes(k.bytes_read) },
  { title: "Writes", help: "Per call", text: (k) => bytes(k.bytes_written) },
  {
    title: "Grid",
    help: "Programs for Triton; threads for Metal and the CPU",
    text: (k) => (k.config ?? k).launch?.grid.join("×") ?? "",
  },
  {
    title: "Group",
    help: "Threads in a group",
    text: (k) => (k.config ?? k).launch?.group?.join("×") ?? "",
  },
  { title: "Regs", help: "Registers per thread", text: (k) => `${resources(k)?.registers ?? ""}` },
];

export function headings(): HTMLElement[] {
  return [el("span", "", "Kernel"), ...COLUMNS.map((c) => cell(c.title, c.title, c.help))];
}

/** A kernel gets a tag for its language, unless that is the `usual` one. */
export function cells(kernel: Kernel, links: Links, usual: string): HTMLElement[] {
  const tags = [
    kernel.eager ? usual !== "" && "eager" : kernel.language !== usual && kernel.language,
    kernel.backward && "backward",
    kernel.phase,
    launches(kernel) > 1 && `×${launches(kernel)}`,
  ].map((tag) => tag && el("span", "kx-tag", tag));
  const spills = resources(kernel)?.spills;
  const spill = Boolean(spills) && el("span", "kx-tag kx-spill", `spills ${spills}`);
  return [
    el("span", "kx-kernel-name", name(kernel), ...tags, spill),
    ...COLUMNS.map(({ title, text }) => cell(title, text(kernel, links))),
  ];
}

/** Counts a kernel's launches in one run of the cell. */
export function launches({ calls, runs }: Kernel): number {
  return calls * (runs ?? 1);
}

/** A long name loses its middle, because the number at its end tells it from its neighbours. */
export function name(kernel: Kernel): HTMLElement {
  const at = kernel.name.search(/[_.]\d+$|$/);
  const parts = [kernel.name.slice(0, at), kernel.name.slice(at)].map((p) => el("span", "", p));
  return Object.assign(el("span", "kx-name", ...parts), { title: kernel.name });
}

/** `config` is the candidate that is shown, once it has been compiled. */
export function facts(kernel: Kernel, config: Config | null): HTMLElement[] {
  const { calls, runs } = kernel;
  const { launch } = config ?? kernel;
  const used = config ? config.resources : resources(kernel);
  const candidates = kernel.launch?.candidates ?? 1;
  const unfit = config?.problem ? (used ? "can't launch" : "doesn't compile") : "";
  const shared = used?.shared_bytes ?? launch?.shared_bytes;
  const spilled = used?.spills ? `${count(used.spills, "register")} spilled` : "";
  return [
    unfit,
    spilled,
    config && (candidates > 1 || kernel.choices) && config.label,
    !config && candidates > 1 && `the first of ${candidates} configs`,
    config?.occupancy && `${percent(config.occupancy)} occupancy`,
    kernel.flops && metric(kernel.flops, "FLOP"),
    used && count(used.registers, "register"),
    used && !spilled && "no spills",
    (used || shared) && `${sharedBytes(shared ?? 0)} shared`,
    launch && `grid ${launch.grid.join("×")}`,
    launch?.group && `group ${launch.group.join("×")}`,
    calls > 1 && `launched from ${calls} places`,
    runs !== 1 &&
      (runs === null ? "in a loop of unknown length" : runs ? `runs ${runs} times` : UNCOUNTED),
    kernel.eager && "runs eagerly, outside any compiled graph",
    kernel.language === "library" &&
      !kernel.eager &&
      "left to a library, so there is no code but the call",
    operations(kernel) !== kernel.name && operations(kernel),
  ].flatMap((fact) =>
    fact ? el("span", fact === spilled || fact === unfit ? "kx-spill" : "", fact) : [],
  );
}

/** Returns a kernel's registers and memory, known once any of its compiled stages has arrived. */
export function resources(kernel: Kernel): Resources | undefined {
  const parts = [kernel.config, ...Object.values(kernel.stages)];
  return parts.find((part) => part?.resources)?.resources ?? undefined;
}

function time({ seconds }: Kernel): string {
  return seconds === undefined ? "" : duration(seconds);
}

function operations(kernel: Kernel): string {
  return tally(kernel.ops.map(operation));
}

function cell(column: string, text: string, title = text): HTMLElement {
  return Object.assign(el("span", `kx-${column.toLowerCase()}`, text), { title });
}
