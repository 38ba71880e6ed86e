// Numbers, shapes and names as they are written on screen.

import type { Value } from "./messages";

export const number: (n: number) => string = new Intl.NumberFormat("en").format;

export const clamp = (n: number, low: number, high: number): number =>
  Math.max(low, Math.min(n, high));

export function count(n: number, noun: string): string {
  return `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
}

export function shortType(dtype: string): string {
  return dtype.replace(/^(b?f)loat|^(u)int|^(i)nt|^(c)omplex/, "$1$2$3$4");
}

export function value([shape, dtype]: Value): string {
  return `${shortType(dtype)}[${shape.join(",")}]`;
}

export const bytes = (n: number | null): string => metric(n, "B");

/** Cards' limits on shared memory are given in KiB. */
export const sharedBytes = (n: number): string =>
  n < 1024 ? `${n} B` : `${Number((n / 1024).toFixed(1))} KiB`;

export const percent = (share: number): string => `${Math.round(share * 100)}%`;

export function duration(seconds: number, digits = 3): string {
  const rounded = Number(seconds.toPrecision(digits));
  const power = rounded >= 1 ? 0 : rounded >= 1e-3 ? 1 : 2;
  return `${Number((rounded * 1000 ** power).toPrecision(digits))} ${["s", "ms", "µs"][power]}`;
}

/** An estimated time, which is good for two digits at most. */
export const rough = (seconds: number): string => `~${duration(seconds, 2)}`;

export function metric(n: number | null, unit = ""): string {
  if (n === null) return "?";
  const power = Math.min(4, Math.floor(Math.log10(Math.max(n, 1) * 1.0005) / 3));
  return `${Number((n / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T"][power]}${unit}`.trim();
}

/** Returns a value's bytes, or null if a size is symbolic or the value is no array. */
export function size([shape, dtype]: Value): number | null {
  const bits = dtype === "bool" ? 8 : Number(dtype.match(/\d+/)?.[0]);
  const total = shape.reduce<number>((product, n) => product * Number(n), bits / 8);
  return Number.isNaN(total) ? null : Math.ceil(total);
}

export function operation(op: string): string {
  return op.replace(/^(aten|prims)(\.|::)/, "").replace(/\.default$/, "");
}

/** The distinct names, commonest first: "mul ×3, add". */
export function tally(names: string[]): string {
  const counts = new Map<string, number>();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  const sorted = [...counts].sort((a, b) => b[1] - a[1]);
  return sorted.map(([name, n]) => (n > 1 ? `${name} ×${n}` : name)).join(", ");
}
