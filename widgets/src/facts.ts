// What is said about a kernel in the line above its code.

import { el } from "./dom";
import { bytes, count, metric, operation, percent, sharedBytes, tally } from "./format";
import type { Config, Kernel, Resources } from "./messages";

const UNCOUNTED = "not counted among the launches";

/** Counts a kernel's launches in one run of the cell. */
export function launches({ calls, runs }: Kernel): number {
  return calls * (runs ?? 1);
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
    kernel.bytes_read !== null && `reads ${bytes(kernel.bytes_read)}`,
    kernel.bytes_written !== null && `writes ${bytes(kernel.bytes_written)}`,
    ...kernel.notes,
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

export function operations(kernel: Kernel): string {
  return tally(kernel.ops.map(operation));
}
