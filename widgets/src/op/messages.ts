// Generated from kernelext/views/op/messages.py.
// Don't edit this file. To renew it, run: python scripts/generate_messages.py

import type { Finding, Listing } from "../messages";

export interface Sample {
  listing: Listing | null;
}

export interface Handling {
  kind: string;
  note: string;
  listing: Listing | null;
}

export interface Rule {
  name: string;
  present: boolean;
  note: string;
  listing: Listing | null;
}

export interface Shown {
  listing: Listing;
  call: Listing | null;
}

export interface Page {
  name: string;
  kind: string;
  schema: string;
  overloads: [string, string][];
  facts: [string, string[]][];
  doc: [string, string][];
  doc_of: string;
  findings: Finding[];
  opens_on: string;
  own_call: boolean;
  sample: Sample | null;
  inductor: Handling | false | null;
  rules: Rule[];
  stages: [string, string, Shown | null][];
}

export type Listed = [name: string, framework: string, summary: string, functions: string[]];

export type Opening = Page | Listed[];
