// The model's JSON form, with the highlighting and colours that kernelext/views adds.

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
  details?: [string, string][];
  opens?: string;
}

export interface Listing {
  name: string;
  language: string;
  text: string;
  spans: string[];
  links: Record<string, number[]>;
}

export interface Stage extends Listing {
  nodes: GraphNode[];
  terminals: GraphNode[];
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
  stages: Stages;
}

export interface Trace {
  framework: string;
  target: string;
  sources: Source[];
  origins: Place[][];
  findings: Finding[];
  stages: Stages;
  kernels: Kernel[] | null;
  opens_on: string;
}

export function unpack<T>(gzipped: DataView): Promise<T> {
  const stream = new Blob([gzipped as DataView<ArrayBuffer>]).stream();
  return new Response(stream.pipeThrough(new DecompressionStream("gzip"))).json();
}
