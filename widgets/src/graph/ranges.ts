// Cuts a long sequence that has no structure of its own into ranges, in program order.

import { number } from "../format";
import {
  type Group,
  group,
  isGroup,
  launchCount,
  type Member,
  operationsOf,
  runs,
} from "./members";
import { stem } from "./repeats";

export const BUDGET = 40; // boxes in a first view, and members in a group
const LONGEST_RUN = 2; // loose operations in a row, in a group that also has named parts
const LONGEST_LEAD = 4;
const CHUNK = 25;

export function byRange(parent: Group): void {
  const loose = (member: Member) => !isGroup(member) && !member.caption;
  let { members } = parent;
  if (members.length > CHUNK && !members.every(loose)) {
    const parts = runs(members, (a, b) => loose(a) && loose(b));
    members = parts.flatMap((run) => (run.length > LONGEST_RUN ? [range(run)] : run));
  }
  parent.members = split(members);
  for (const member of parent.members) member.parent = parent;
}

/** Folds what comes before a model's layers, so that masks and positions don't take their room. */
export function byLead(parent: Group): void {
  const { members, operations } = parent;
  const isMost = (member: Member) => operationsOf(member).length > operations.length / 2;
  const layers = members.filter(isGroup).find((each) => each.kind === "repeat" && isMost(each));
  if (!layers) return;
  const before = members.slice(0, members.indexOf(layers));
  // A first layer may differ too much to be in the repeat.
  const isLayer = (each: Member) => isGroup(each) && stem(each.label) === stem(layers.label);
  const lead = before.filter((each) => !isLayer(each));
  if (lead.length <= LONGEST_LEAD) return;
  const folded = group(`before ${layers.label}`, lead, "lead");
  members.splice(0, before.length, folded, ...before.filter(isLayer));
}

/** A range counts kernels or operations, from the start of the nearest group that isn't one. */
export function numberRanges(parent: Group, operations = 0, launches = 0): void {
  for (const member of parent.members) {
    const [size, launched] = [operationsOf(member).length, launchCount(member)];
    if (isGroup(member) && member.kind === "range") {
      const [noun, before, n] = launched
        ? (["launches", launches, launched] as const)
        : (["ops", operations, size] as const);
      member.label = `${noun} ${number(before + 1)}–${number(before + n)}`;
      numberRanges(member, operations, launches);
    } else if (isGroup(member)) numberRanges(member);
    operations += size;
    launches += launched;
  }
}

function split(members: Member[]): Member[] {
  if (members.length <= BUDGET) return members;
  let size = members.length > 5 * CHUNK ? CHUNK : 10;
  while (members.length > size * CHUNK) size *= size % 100 ? 4 : 5;
  const parts: Member[] = [];
  for (let at = 0; at < members.length; at += size) {
    const part = members.slice(at, at + size);
    parts.push(part.length > 1 ? range(part) : part[0]);
  }
  return parts;
}

function range(members: Member[]): Group {
  return group("", split(members), "range");
}
