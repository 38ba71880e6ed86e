// A picture as elements: HTML boxes and frames, over and under SVG arrows.

import { boundaryDetails, reasons } from "../boundaries";
import { button, el, svg } from "../dom";
import { count, operation, tally } from "../format";
import type { Links } from "../links";
import type { Boundary, GraphNode } from "../messages";
import { drawArrows } from "./arrows";
import { type Face, nameOf, times, tuckedIn } from "./boxes";
import type { Rect } from "./layout";
import { type Group, isGroup, type Member } from "./members";
import type { Picture } from "./picture";
import { BUDGET } from "./ranges";
import { ordinal } from "./repeats";
import type { Box, Frame, Scene } from "./scene";

/** What the elements ask of the pane around them. */
export interface Actions {
  links: Links;
  /** Whether boxes carry their share of the time. */
  timed: boolean;
  /** In a graph of kernels, the reasons for its arrows. */
  boundaries: Boundary[];
  toggle(group: Group): void;
  /** Shows one instance of a repeat or, given null, all of them. */
  show(repeat: Group, instance: Group | null): void;
  choose(node: GraphNode, element: HTMLElement): void;
  showCode(kernel: number): void;
  openLayout(label: string): void;
}

/** A box, or a frame's title. */
export interface Stop {
  member: Member;
  element: HTMLElement;
  /** The whole element, and the part of it that takes the keyboard's focus. */
  rect: Rect;
  grip: Rect;
  box?: Box;
}

export function draw(
  { scene, faces, layout }: Picture,
  font: string,
  actions: Actions,
): { elements: Element[]; stops: Stop[] } {
  const put = (element: HTMLElement, { x, y, width, height }: Rect) => {
    element.style.cssText += `left:${x}px;top:${y}px;width:${width}px;height:${height}px`;
    return element;
  };
  const stops: Stop[] = [];
  const frames = scene.frames.flatMap((frame, i) => {
    if (frame.group.kind === "passes") return [];
    const [rect, element] = [layout.frames[i], titleOf(frame, actions)];
    stops.push({ member: frame.group, element, rect, grip: { ...rect, height: 17 } });
    const buttons = [stepper(frame, actions), codeButton(frame.group, actions)];
    const drawn = el("div", "kx-frame", element, ...buttons);
    drawn.dataset.kind = frame.group.pass ?? frame.group.kind ?? "";
    return put(drawn, rect);
  });

  const wires = svg("svg", { width: layout.width, height: layout.height });
  const arrows = drawArrows(scene, layout, font);
  wires.append(...arrows);
  explain(scene, arrows, actions);
  const boxes = scene.boxes.map((box, i) => {
    const [rect, element] = [layout.boxes[i], boxOf(box, faces[i], actions)];
    const own = arrows.filter((_, n) => scene.arrows[n].from === box || scene.arrows[n].to === box);
    const light = (on: boolean) => () => {
      for (const arrow of own) arrow.classList.toggle("kx-hovered", on);
    };
    element.onpointerenter = element.onfocus = light(true);
    element.onpointerleave = element.onblur = light(false);
    stops.push({ member: box.member, element, rect, grip: rect, box });
    return put(element, rect);
  });
  const elements = [...frames, wires, ...boxes];
  // The graph is one stop for Tab, and the arrow keys move within it.
  for (const element of [...frames, ...boxes]) {
    for (const inner of element.querySelectorAll("button")) inner.tabIndex = -1;
  }
  return { elements, stops };
}

/** Has each arrow between two kernels say, on hover and on a click, why they aren't one. */
function explain(scene: Scene, arrows: SVGElement[], { boundaries, links }: Actions): void {
  const between = new Map<Box, Map<Box, Set<Boundary>>>();
  for (const boundary of boundaries) {
    for (const [writer, reader] of boundary.edges) {
      const [from, to] = [scene.boxOf[writer], scene.boxOf[reader]];
      const leaving = between.get(from) ?? new Map<Box, Set<Boundary>>();
      between.set(from, leaving.set(to, (leaving.get(to) ?? new Set()).add(boundary)));
    }
  }
  for (const [i, { from, to }] of scene.arrows.entries()) {
    const found = [...(between.get(from)?.get(to) ?? [])];
    const d = arrows[i].querySelector("path")?.getAttribute("d");
    if (!found.length || !d) continue;
    const title = svg("title");
    title.textContent = reasons(found);
    arrows[i].classList.add("kx-explained");
    arrows[i].append(title, svg("path", { d, class: "kx-grip" }));
    const selection = {
      label: `${found[0].producer} → ${found[0].consumer}`,
      origins: found.flatMap(({ origins }) => origins),
      details: () => boundaryDetails("Why these kernels aren't one", found),
    };
    arrows[i].onclick = () => links.toggle(selection, arrows[i]);
  }
}

function titleOf({ group }: Frame, { toggle, links }: Actions): HTMLElement {
  const title = button(nameOf(group), () => toggle(group), `Fold ${group.label}`);
  title.append(badge(group));
  links.attachHover(title, group);
  return title;
}

/** "×12", which says on hover whether the instances are exactly alike. */
function badge(group: Group): HTMLElement | string {
  if (!group.odd) return times(group) && el("span", "kx-times", times(group));
  const names = group.odd.slice(0, 6).map(({ label }) => label);
  const title = names.length
    ? `Nearly alike. These differ from ${group.usual?.label}: ${names.join(", ")}${group.odd.length > 6 ? ", …" : ""}`
    : "All have the same operations and shapes";
  return Object.assign(el("span", "kx-times", times(group)), { title });
}

function stepper({ group, instance }: Frame, { show }: Actions): HTMLElement | null {
  if (!group.usual) return null;
  const instances = group.members as Group[];
  if (!instance) {
    const one = button("one", () => show(group, group.usual ?? null), `Show one ${group.label}`);
    return el("span", "kx-stepper", one);
  }
  const step = (by: number) => () =>
    show(group, instances.at((instances.indexOf(instance) + by) % instances.length) ?? null);
  return el(
    "span",
    "kx-stepper",
    button("‹", step(-1), `Previous ${group.label} ([)`),
    Object.assign(el("span", "", ordinal(instance, instances)), {
      title: `Showing ${instance.label}`,
    }),
    button("›", step(1), `Next ${group.label} (])`),
    instances.length <= BUDGET &&
      button("all", () => show(group, null), `Show every ${group.label}`),
  );
}

function codeButton({ kernel, label }: Group, { showCode }: Actions): HTMLElement | null {
  if (kernel === undefined) return null;
  return sideButton("code", () => showCode(kernel), `Show the code of ${label}`);
}

function sideButton(label: string, action: () => void, title: string): HTMLElement {
  const element = button(label, action, title);
  element.className = "kx-to-code";
  element.addEventListener("click", (event) => event.stopPropagation());
  return element;
}

function boxOf(box: Box, { kind, title, note, height }: Face, actions: Actions): HTMLElement {
  const { links } = actions;
  const { member, origins } = box;
  const heading = el("span", "kx-box-title", title, isGroup(member) && badge(member));
  const element = el("div", `kx-box kx-${kind}`, heading, note && el("span", "kx-box-note", note));
  element.classList.toggle("kx-tall", height > 22);
  element.tabIndex = -1;
  links.colour(element, origins);
  links.attachHover(element, { label: title, origins });
  if (actions.timed) element.append(links.heat(origins));
  if (isGroup(member)) {
    const commonest = tally(member.operations.map(({ op }) => operation(op))).split(", ");
    const facts = [count(member.operations.length, "operation"), ...tuckedIn(box)].join(", ");
    const kind = member.module ? ` (${member.module})` : "";
    element.title = `Open ${member.label}${kind}: ${facts}\n${commonest.slice(0, 6).join(", ")}`;
    element.onclick = () => actions.toggle(member);
    element.append(codeButton(member, actions) ?? "");
  } else {
    const { node } = member;
    const name = node.name ?? "";
    if (node.layout) {
      const open = () => actions.openLayout(name);
      element.append(sideButton("open", open, `Show the layout of ${name}`));
    }
    element.onclick = () => actions.choose(node, element);
  }
  return element;
}
