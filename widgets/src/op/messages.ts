// What kernelext/views/op sends. Null stands for what the kernel has yet to compute.

import type { Finding, Listing } from "../messages";

export interface Sourced {
  note: string;
  listing: Listing | null;
}

export interface Handling extends Sourced {
  kind: string;
}

export interface Shown {
  listing: Listing;
  call: Listing | null;
}

export interface Page {
  name: string;
  kind: string;
  schema: string;
  overloads: [name: string, schema: string][];
  facts: [string, string[]][];
  doc: [kind: "prose" | "code", text: string][];
  doc_of: string;
  findings: Finding[];
  opens_on: string;
  own_call: boolean;
  sample: { listing: Listing | null } | null;
  /** False for what Inductor never sees. */
  inductor: Handling | false | null;
  rules: (Sourced & { name: string; present: boolean })[];
  stages: [name: string, caption: string, shown: Shown | null][];
}

export type Entry = [name: string, framework: string, summary: string];
