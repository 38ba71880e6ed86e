// What kernelext/views/payload.py sends for a trace.

export type Place = [source: number, line: number];
export type Value = [shape: (number | string)[], dtype: string];

export interface Source {
  label: string;
  lines: [number, string][];
  spans: string[];
  colours: (string | null)[];
}

export interface Finding {
  kind: string;
  line: number | null;
  message: string;
}

export interface GraphNode {
  id: number;
  op: string;
  name?: string;
  inputs?: [node: number, output: number][];
  outputs?: Value[];
  group?: string[];
  origins?: number[];
  text_line?: number;
  details?: [string, string][];
  opens?: string;
  /** A sparse input's format. Its outputs are its buffers. */
  layout?: string;
  sharding?: string;
  flops?: number;
  nbytes?: number;
  /** How often the loops around it run it, if that is known and isn't once. */
  runs?: number;
  backward?: boolean;
  /** What it does to `ref` at `index`, or else to the outside world. */
  effect?: string;
  ref?: string;
  index?: string;
  /** The nodes whose effects must come first. */
  after?: number[];
}

export interface Listing {
  name: string;
  language: string;
  text: string;
  spans: string[];
  links: Record<string, number[]>;
  /** Runs of boilerplate, as the first and last line. */
  folds: [number, number][];
}

export interface Resources {
  registers: number;
  spills: number;
  shared_bytes: number;
}

export interface Launch {
  grid: number[];
  group: number[] | null;
  shared_bytes: number | null;
  candidates: number;
}

export interface Stage extends Listing {
  nodes: GraphNode[];
  terminals: GraphNode[];
  resources: Resources | null;
  /** Why its nodes were left out. */
  refused?: string;
  /** In a kernel graph: the group of each launch, and its kernel's index. */
  launches?: [group: string[], kernel: number][];
}

/** In order, with null for a stage that the kernel has yet to compute. */
export type Stages = Record<string, Stage | null>;

export interface Kernel extends Listing {
  origins: number[];
  ops: string[];
  backward: boolean;
  calls: number;
  bytes_read: number | null;
  bytes_written: number | null;
  flops: number | null;
  /** Measured, for all of its calls. */
  seconds?: number;
  launch: Launch | null;
  stages: Stages;
}

/** All that differs between targets. Answers from the kernel are kept here as they arrive. */
export interface Target {
  name: string;
  title: string;
  attached: boolean;
  opens_on: string;
  findings: Finding[];
  stages: Stages;
  kernels: Kernel[] | null;
  kernelGraph?: Stage;
  times: { kernels: number[]; unattributed: number } | null;
}

export interface Trace {
  framework: string;
  targets: string[];
  sources: Source[];
  origins: Place[][];
  /** Measured seconds, by origin. */
  heat: Record<number, number> | null;
  graph: Stage;
  columns: Target[];
}

export function unpack<T>(gzipped: DataView): Promise<T> {
  const stream = new Blob([gzipped as DataView<ArrayBuffer>]).stream();
  return new Response(stream.pipeThrough(new DecompressionStream("gzip"))).json();
}
