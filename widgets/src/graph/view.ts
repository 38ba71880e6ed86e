// The graph pane: draws the visible part of a stage's graph, and folds and opens its groups.

import { button, el, svg } from "../dom";
import { count, operation } from "../format";
import type { Origins } from "../links";
import type { Context, Pane } from "../pane";
import type { Stage } from "../wire";
import { drawArrows } from "./arrows";
import { details, type Face, face } from "./boxes";
import { Camera } from "./camera";
import { type Layout, Layouter, type Rect, type Sketch } from "./layout";
import { type Box, buildScene, type Scene } from "./scene";
import {
  buildTree,
  type Group,
  initiallyOpen,
  isGroup,
  launchesIn,
  type Member,
  type Tree,
} from "./tree";

interface Drawn {
  element: HTMLElement;
  rect: Rect;
  origins: Origins;
  arrows: SVGElement[];
}

export class GraphPane implements Pane {
  private readonly world = el("div", "kx-world");
  private readonly viewport = el("div", "kx-viewport", this.world);
  private readonly camera = new Camera(this.viewport, this.world);
  private readonly message = el("div", "kx-graph-message");
  readonly el = el("div", "kx-graph", this.viewport, this.message, this.controls());
  private readonly layouter = new Layouter();
  private readonly observer = new ResizeObserver(() => this.frame());
  private readonly tree: Tree;
  private readonly open: Set<Group>;
  private readonly rects = new Map<Member, Rect>();
  private bounds: Rect = { x: 0, y: 0, width: 0, height: 0 };
  private drawn: Drawn[] = [];
  private folded: Group[] = [];
  private cursor = 0;

  constructor(
    private readonly context: Context,
    private readonly stage: Stage,
    private readonly showCode?: (kernel: number) => void,
  ) {
    this.tree = buildTree(stage);
    this.open = initiallyOpen(this.tree.root);
    this.viewport.tabIndex = 0;
    this.viewport.ariaLabel = `The ${stage.launches ? "kernel" : stage.name} graph`;
    this.observer.observe(this.viewport);
    // Text is measured in the page's font, which is known once this is in the page.
    requestAnimationFrame(() => this.redraw());
  }

  height(): number {
    return this.bounds.height;
  }

  paint(): void {
    for (const { element, origins } of this.drawn) this.context.links.light(element, origins);
  }

  reveal(step?: 1 | -1): void {
    const matches = this.drawn.filter(({ origins }) => this.context.links.matches(origins));
    if (!matches.length) return;
    matches.sort((a, b) => a.rect.y - b.rect.y);
    this.cursor = step ? (this.cursor + step + matches.length) % matches.length : 0;
    if (!step) this.camera.reveal(matches[matches.length - 1].rect, 12);
    const match = matches[this.cursor];
    this.camera.reveal(match.rect, 12);
    for (const box of this.drawn) {
      box.element.classList.toggle("kx-cursor", Boolean(step) && box === match);
    }
  }

  status(): string {
    const { links } = this.context;
    const { nodes } = this.stage;
    if (this.stage.launches) {
      const launches = launchesIn(this.tree.root);
      const all = count(launches.length, "kernel call");
      if (!links.pinned) return all;
      return `${launches.filter(({ origins }) => links.matches(origins)).length} of ${all}`;
    }
    const all = count(nodes.length, "operation");
    if (links.pinned) {
      const matched = nodes.filter((node) => links.matches(node.origins ?? []));
      return `${matched.length.toLocaleString("en")} of ${all}`;
    }
    if (!this.folded.length) return all;
    const hidden = this.folded.reduce((sum, group) => sum + group.operations.length, 0);
    const share = hidden === nodes.length ? "" : ` ${hidden.toLocaleString("en")} of them`;
    const how = this.folded.every((group) => group.automatic) ? " in program order" : "";
    return `${all},${share} folded${how} into ${count(this.folded.length, "group")}: click one to open it`;
  }

  dispose(): void {
    this.layouter.stop();
    this.observer.disconnect();
  }

  private controls(): HTMLElement {
    return el(
      "div",
      "kx-zoom",
      button("+", () => this.camera.scaleBy(1.3), "Zoom in (Ctrl and the wheel)"),
      button("−", () => this.camera.scaleBy(1 / 1.3), "Zoom out"),
      button("Fit", () => this.camera.fit(this.bounds)),
    );
  }

  private frame(): void {
    if (this.camera.moved || !this.drawn.length || !this.viewport.clientHeight) return;
    const start = this.drawn.reduce((a, b) => (b.origins.length && !a.origins.length ? b : a));
    this.camera.open(this.bounds, start.rect);
  }

  private toggle(group: Group): void {
    if (!this.open.delete(group)) this.open.add(group);
    this.viewport.focus({ preventScroll: true });
    this.redraw(group);
  }

  private async redraw(toggled?: Group): Promise<void> {
    const scene = buildScene(this.tree, this.open);
    const font = getComputedStyle(this.el).fontFamily || "sans-serif";
    const faces = scene.boxes.map((box) => face(box, this.tree, font));
    this.message.textContent = "Laying out…";
    let layout: Layout;
    try {
      layout = await this.layouter.arrange(sketch(scene, faces));
    } catch (error) {
      this.message.textContent = `This graph can't be laid out (${error}). Its text still works.`;
      return;
    }
    this.message.textContent = "";
    const before = toggled && this.rects.get(toggled);
    this.draw(scene, faces, layout, font);
    this.context.links.hover(null); // what was under the pointer is gone
    this.context.refresh();
    const after = toggled && this.rects.get(toggled);
    if (before && after) {
      const top = ({ x, y, width }: Rect) => ({ x: x + width / 2, y });
      this.camera.follow(top(before), top(after));
      this.camera.reveal(after, 8);
    } else {
      this.frame();
      this.reveal();
    }
  }

  private draw(scene: Scene, faces: Face[], layout: Layout, font: string): void {
    this.bounds = { x: 0, y: 0, width: layout.width, height: layout.height };
    this.folded = scene.boxes.map((box) => box.member).filter(isGroup);
    this.rects.clear();
    const put = (element: HTMLElement, member: Member, rect: Rect) => {
      const { x, y, width, height } = rect;
      element.style.cssText += `left:${x}px;top:${y}px;width:${width}px;height:${height}px`;
      this.rects.set(member, rect);
      return element;
    };
    const frames = scene.frames.map((group, i) =>
      put(this.frameOf(group), group, layout.frames[i]),
    );
    const drawn = new Map<Box, Drawn>();
    for (const [i, box] of scene.boxes.entries()) {
      const { member } = box;
      const origins = (isGroup(member) ? member.origins : member.node.origins) ?? [];
      const element = put(this.boxOf(member, faces[i], origins), member, layout.boxes[i]);
      drawn.set(box, { element, rect: layout.boxes[i], origins, arrows: [] });
    }
    this.drawn = [...drawn.values()];

    const wires = svg("svg", { width: layout.width, height: layout.height });
    const labelled = ({ member }: Box) => isGroup(member) || !this.tree.terminals.has(member.node);
    for (const [i, arrow] of drawArrows(scene, layout, font, labelled).entries()) {
      const { from, to } = scene.arrows[i];
      for (const box of [from, to]) drawn.get(box)?.arrows.push(arrow);
      wires.append(arrow);
    }
    for (const { element, arrows } of this.drawn) {
      element.onpointerenter = element.onpointerleave = ({ type }) => {
        for (const arrow of arrows) arrow.classList.toggle("kx-hovered", type === "pointerenter");
      };
    }
    this.world.replaceChildren(...frames, wires, ...this.drawn.map((box) => box.element));
  }

  private frameOf(group: Group): HTMLElement {
    const title = button(group.label, () => this.toggle(group), `Fold ${group.label}`);
    this.context.links.attachHover(title, group);
    return el("div", "kx-frame", title, this.codeButton(group));
  }

  private codeButton({ kernel, label }: Group): HTMLElement | null {
    if (kernel === undefined) return null;
    const element = button("code", () => this.showCode?.(kernel), `Show the code of ${label}`);
    element.className = "kx-to-code";
    element.addEventListener("click", (event) => event.stopPropagation());
    return element;
  }

  private layoutButton(label: string): HTMLElement {
    const element = button(
      "open",
      () => this.context.openLayout(label),
      `Show the layout of ${label}`,
    );
    element.className = "kx-to-code";
    element.addEventListener("click", (event) => event.stopPropagation());
    return element;
  }

  private boxOf(member: Member, { kind, title, note }: Face, origins: Origins): HTMLElement {
    const { links } = this.context;
    const label = [el("span", "kx-box-title", title), note && el("span", "kx-box-note", note)];
    const element = el("div", `kx-box kx-${kind}`, ...label);
    links.colour(element, origins);
    // In a later stage, several nodes come from one operation, and would each claim all its time.
    if (links.isFirst(this.stage)) element.append(links.heat(origins));
    if (isGroup(member)) {
      element.title = `Open ${member.label}`;
      element.onclick = () => this.toggle(member);
      links.attachHover(element, member);
      element.append(this.codeButton(member) ?? "");
    } else {
      const { node } = member;
      if (node.layout) element.append(this.layoutButton(node.name ?? ""));
      links.attach(element, {
        label: `${operation(node.op)} ${node.name ?? `#${node.id}`}`,
        origins,
        details: () => details(node, this.tree, links),
        operator: this.tree.terminals.has(node)
          ? undefined
          : { op: node.op, stage: this.stage.name },
      });
    }
    return element;
  }
}

function sketch({ boxes, frames, arrows }: Scene, faces: Face[]): Sketch {
  const frame = (member: Member) => frames.indexOf(member.parent as Group);
  const index = new Map(boxes.map((box, i) => [box, i]));
  return {
    boxes: boxes.map(({ member }, i) => ({
      ...faces[i],
      frame: frame(member),
      folded: isGroup(member),
    })),
    frames: frames.map((group) => ({ frame: frame(group) })),
    arrows: arrows.map(({ from, to }) => ({
      from: index.get(from) as number,
      to: index.get(to) as number,
    })),
  };
}
