// Generated from kernelext/views/messages.py and kernelext/views/trace/messages.py.
// Don't edit this file. To renew it, run: python scripts/generate_messages.py

export type Links = Record<number, number[]>;

export type Place = [source: number, line: number];

export interface Finding {
  kind: string;
  line: number | null;
  message: string;
  place: Place | null;
}

export interface Reply {
  id: string;
  step?: string;
  done?: boolean;
  error?: string;
  findings?: Finding[];
}

export interface Source {
  label: string;
  lines: [number, string][];
  spans: string[];
  colours: (string | null)[];
  package: string;
}

export interface Listing {
  name: string;
  language: string;
  text: string;
  links: Links;
  spans: string[];
  folds: [number, number][];
}

export interface Boundary {
  producer: string;
  consumer: string;
  nbytes: number | null;
  count: number;
  reason: string;
  quote: string | null;
  line: number | null;
  origins: number[];
  edges: [number, number][];
}

export interface Estimate {
  launches: string;
  time: string;
  memory: string;
  verdict: "" | "tight" | "over";
  filled: number | null;
  basis: string;
  seconds: number | null;
  kernels: number[];
  waiting: number;
  at_least: Record<number, number>;
  heat: Record<number, number>;
  has_backward: boolean;
  bounds: [string, number][];
  lines: [number | null, number][];
  peak: number;
  peak_line: number | null;
  kinds: [string, number, string][];
  largest: [string, string, number, string, number[]][];
}

export interface Outlook {
  estimate: Estimate | null;
  boundaries: Boundary[];
}

export type Module = [path: string, kind: string];

export type Chain = Module[];

export interface ModuleRow {
  depth: number;
  name: string;
  kind: string;
  repeats: number;
  paths: string[];
  figures: [string, number][];
}

export interface Modules {
  headings: string[];
  rows: ModuleRow[];
}

export interface Pass {
  name: string;
  language: string;
  text: string;
  links: Links;
  spans: string[];
  folds: [number, number][];
  before: string | null;
  added: number;
  removed: number;
}

export type Edge = [node: number, output: number];

export type Value = [shape: (number | string)[], dtype: string];

export interface GraphNode {
  id: number;
  op: string;
  name?: string;
  inputs?: Edge[];
  outputs?: Value[];
  group?: string[];
  origins?: number[];
  text_line?: number;
  details?: [string, string][];
  opens?: string;
  layout?: string;
  sharding?: string;
  flops?: number;
  nbytes?: number;
  runs?: number;
  backward?: boolean;
  effect?: string;
  ref?: string;
  index?: string;
  after?: number[];
  present_shapes?: number[][];
}

export interface Resources {
  registers: number;
  spills: number;
  shared_bytes: number;
}

export interface Stage {
  name: string;
  language: string;
  text: string;
  links: Links;
  spans: string[];
  folds: [number, number][];
  nodes: GraphNode[];
  terminals: GraphNode[];
  resources: Resources | null;
  refused?: string;
  launches?: [string[], number][];
  kernel_names?: string[];
  boundaries?: Boundary[];
}

export type Stages = Record<string, Stage | null>;

export interface Launch {
  grid: number[];
  group: number[] | null;
  shared_bytes: number | null;
  candidates: number;
}

export interface Access {
  line: number | null;
  kind: string;
  buffer: string | null;
  width: number | null;
  coalesced: boolean | null;
  reason: string;
  efficiency: number | null;
  via: string | null;
  origins: number[];
}

export interface Product {
  line: number | null;
  instruction: string | null;
  reason: string | null;
}

export interface Config {
  label: string;
  resources: Resources | null;
  occupancy: number | null;
  limited_by: string | null;
  limits: Record<string, number>;
  problem: string | null;
  launch: Launch | null;
  accesses: Access[];
  products: Product[];
  tensor_cores: boolean | null;
  stages: Stages;
}

export interface Configs {
  note: string;
  names: string[];
  rows: [string[], Config][];
  shown: number | null;
}

export interface Kernel {
  name: string;
  language: string;
  text: string;
  links: Links;
  spans: string[];
  folds: [number, number][];
  origins: number[];
  main: number[];
  module: string;
  what: string;
  where: string;
  ops: string[];
  backward: boolean;
  calls: number;
  runs: number | null;
  eager: boolean;
  phase: string | null;
  bytes_read: number | null;
  bytes_written: number | null;
  flops: number | null;
  launch: Launch | null;
  stages: Stages;
  choices: Listing | null;
  notes: string[];
  is_tuned: boolean;
  config: Config | null;
  configs: Configs | null;
  is_editable: boolean;
}

export interface Times {
  kernels: number[];
  unattributed: number;
}

export interface Target {
  name: string;
  title: string;
  attached: boolean;
  host: string | null;
  opens_on: string;
  findings: Finding[];
  kernels: Kernel[] | null;
  stages: Stages;
  times: Times | null;
  outlook: Outlook;
  extra_tabs: string[];
  graph: Stage | null;
  is_pending: boolean;
}

export interface Trace {
  framework: string;
  targets: string[];
  sources: Source[];
  heat: Record<number, number> | null;
  origins: Place[][];
  chains: Chain[];
  chain_of: number[];
  graph: Stage;
  columns: Target[];
}

export interface Costs {
  flops: number;
  nbytes: number;
  uncounted: string[];
  lines: [number | null, number, number, number[]][];
  peak: number;
  line: number | null;
  inputs: number;
  curve: [number, number[]][];
  arrays: number;
  alive: [string, Value, number | null, number[]][];
}
