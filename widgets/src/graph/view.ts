// The graph pane: keeps which groups are open, and answers the pointer and the keyboard.

import { button, el } from "../dom";
import { clamp, count, number } from "../format";
import type { GraphNode, Stage } from "../messages";
import type { Context, Pane, Spot } from "../pane";
import { Camera } from "./camera";
import { details, named, producers, users } from "./details";
import { type Actions, draw, type Stop } from "./drawing";
import { DIRECTIONS, neighbour } from "./keys";
import { Layouter, type Rect, type Size } from "./layout";
import {
  ancestors,
  type Group,
  isGroup,
  launchesIn,
  launchOf,
  type Member,
  originsOf,
} from "./members";
import { compose, firstPicture, heart, LEGIBLE, type Picture } from "./picture";
import { buildScene, type Folding, type Scene, shownOf } from "./scene";
import { buildTree, type Tree } from "./tree";

const ROOM = clamp(innerHeight - 295, 360, 630); // pixels that the graph can grow to
const BAR = 30; // pixels above the graph, for the buttons
const MOST_OPENED = 8; // a pin opens the groups around this many operations

export class GraphPane implements Pane {
  private readonly world = el("div", "kx-world");
  private readonly viewport = el("div", "kx-viewport", this.world);
  private readonly camera = new Camera(this.viewport, this.world);
  private readonly message = el("div", "kx-graph-message");
  readonly el = el("div", "kx-graph", this.viewport, this.message, this.controls());
  private readonly layouter = new Layouter();
  private readonly observer = new ResizeObserver(() => this.resized());
  private readonly tree: Tree;
  private readonly folding: Folding = { open: new Set(), shown: new Map() };
  private readonly actions: Actions;
  private picture?: Picture;
  private first?: Promise<void>;
  private stops: Stop[] = [];
  private cursor = 0;
  private marked: unknown;

  constructor(
    private readonly context: Context,
    private readonly stage: Stage,
    showCode: (kernel: number) => void = () => {},
  ) {
    const { links } = context;
    this.layouter.warm();
    this.tree = buildTree(stage, links.trace);
    this.actions = {
      links,
      // In a later stage, several nodes come from one operation, and would each claim all its time.
      timed: stage.name === links.trace.graph.name && !stage.launches,
      boundaries: stage.boundaries ?? [],
      toggle: (group) => {
        if (!this.folding.open.delete(group)) this.folding.open.add(group);
        this.rearrange(group);
      },
      show: (repeat, instance) => {
        this.folding.shown.set(repeat, instance);
        this.rearrange(repeat);
      },
      choose: (node, element) => {
        const { stage: where, node: id } = links.pinned?.facts ?? {};
        links.pin(where === stage.name && id === node.id ? null : this.selection(node), element);
      },
      showCode,
      openLayout: (label) => context.openLayout(label),
    };
    this.viewport.tabIndex = 0;
    this.viewport.ariaLabel = `The ${stage.launches ? "kernel" : stage.name} graph`;
    this.viewport.onkeydown = (event) => this.press(event);
    this.viewport.onpointerenter = this.viewport.onfocus = () => void this.layouter.warm();
    this.observer.observe(this.viewport);
  }

  height(): number {
    const layout = this.picture?.layout;
    if (!layout) return 0;
    return layout.height * clamp(this.camera.scaleToFit(layout, Infinity), LEGIBLE, 1) + BAR;
  }

  paint(): void {
    const { links, found } = this.context;
    for (const { element, box } of this.stops) if (box) links.light(element, box.origins);
    if (this.marked === found) return;
    this.marked = found;
    const matching = found?.size ? this.tree.nodes.filter((node) => found.has(node)) : [];
    const hits = new Set(matching.map(({ id }) => this.picture?.scene.boxOf[id]));
    for (const { element, box } of this.stops) {
      element.classList.toggle("kx-found", Boolean(box) && hits.has(box));
    }
  }

  reveal(step?: 1 | -1): void {
    const { links } = this.context;
    const matches = this.stops.filter(({ box }) => box && links.matches(box.origins));
    if (!matches.length) return;
    if (!step && this.uncover(matches)) {
      this.redraw().then(() => this.reveal());
      return;
    }
    matches.sort((a, b) => a.rect.y - b.rect.y);
    this.cursor = step ? (this.cursor + step + matches.length) % matches.length : 0;
    if (!step) this.camera.reveal(matches[matches.length - 1].rect, 12);
    this.point(matches[this.cursor], Boolean(step));
  }

  async goTo({ node: id }: Spot, focus = false): Promise<void> {
    const node = this.tree.nodes[id ?? -1];
    if (!node) return;
    await this.start();
    // An input with no box of its own is found at its first user.
    const { leaves } = this.tree;
    const near = [node, ...(leaves[node.id] ? [] : users(node, this.tree))];
    const leaf =
      leaves[[...near, ...producers(node, this.tree)].find((n) => leaves[n.id])?.id ?? -1];
    const own = () => this.stops.find(({ member }) => !isGroup(member) && member.node === node);
    if (leaf && !own()) {
      for (const group of ancestors(leaf)) this.folding.open.add(group);
      this.turnTo(leaf);
      await this.redraw();
    }
    const stop = own() ?? this.stopOf(leaf);
    this.context.links.pin(this.selection(node), this.el);
    if (stop) this.point(stop, true);
    if (focus) stop?.element.focus({ preventScroll: true });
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
      return `${number(nodes.filter((node) => links.matches(node.origins ?? [])).length)} of ${all}`;
    }
    const shown = this.stops.map(({ member }) => member).filter(isGroup);
    const folded = this.picture?.scene.boxes.map(({ member }) => member).filter(isGroup) ?? [];
    const repeats = shown.filter((group) => shownOf(group, this.folding));
    const ways = [
      repeats.length && "repeats are drawn once",
      folded.some(({ kind }) => kind === "range") && "long runs are cut in program order",
    ].filter(Boolean);
    if (!folded.length && !repeats.length) return all;
    return `${all}, folded${ways.length ? `: ${ways.join(", ")}` : ""}`;
  }

  dispose(): void {
    this.layouter.stop();
    this.observer.disconnect();
  }

  private controls(): HTMLElement {
    return el(
      "div",
      "kx-zoom",
      button("+", () => this.camera.scaleBy(1.3), "Zoom in (+, or Ctrl and the wheel)"),
      button("−", () => this.camera.scaleBy(1 / 1.3), "Zoom out (−)"),
      button("Fit", () => this.fit()),
    );
  }

  private fit(): void {
    if (this.picture) this.camera.fit();
  }

  private selection(node: GraphNode) {
    const { links } = this.context;
    const { op, id, origins = [] } = node;
    const follow = (other: GraphNode) => this.goTo({ node: other.id }, true);
    return {
      label: named(node, this.tree),
      origins,
      facts: { stage: this.stage.name, node: id, op },
      details: () => details(node, this.tree, links, follow),
      operator: this.tree.terminals.has(node) ? undefined : { op, stage: this.stage.name },
    };
  }

  private stopOf(member?: Member): Stop | undefined {
    return this.stops.find((stop) => stop.member === member);
  }

  private point(stop: Stop, outline: boolean): void {
    this.camera.reveal(stop.rect, outline ? Math.min(120, this.viewport.clientHeight / 4) : 12);
    for (const { element } of this.stops) {
      element.classList.toggle("kx-cursor", outline && element === stop.element);
    }
  }

  /** Opens the groups around a pinned operation, in its own layer. Says whether any changed. */
  private uncover(matches: Stop[]): boolean {
    const { links } = this.context;
    const pinned = this.stage.nodes.filter(({ origins }) => links.matches(origins ?? []));
    const leaves = pinned.slice(0, MOST_OPENED).map(({ id }) => this.tree.leaves[id]);
    // A line or a kernel has many operations, and the boxes that hold them are answer enough.
    const single = links.pinned?.operator || links.pinned?.origins.length === 1;
    const { open } = this.folding;
    const before = open.size;
    for (const group of single ? leaves.flatMap(ancestors) : []) {
      if (!launchOf(group)) open.add(group);
    }
    const shown = !single && matches.some(({ member }) => links.matches(originsOf(member)));
    return (!shown && leaves.length > 0 && this.turnTo(leaves[0])) || open.size > before;
  }

  /** Makes each repeat around a member show the instance that holds it. Says whether any changed. */
  private turnTo(member: Member): boolean {
    const hidden = ancestors(member).filter(
      (group) => group.parent && (shownOf(group.parent, this.folding) ?? group) !== group,
    );
    for (const instance of hidden) this.folding.shown.set(instance.parent as Group, instance);
    return hidden.length > 0;
  }

  private press(event: KeyboardEvent): void {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const at = this.stops.find(({ element }) => element === document.activeElement);
    const around = at ? [at.member, ...ancestors(at.member)].filter(isGroup) : [];
    const framed = around.filter((group) => this.stopOf(group) && !this.stopOf(group)?.box);
    const turn = (by: number) => () => {
      const repeat = framed.find((group) => shownOf(group, this.folding));
      const index = repeat?.members.indexOf(shownOf(repeat, this.folding) as Group) ?? 0;
      const instance = repeat?.members.at((index + by) % repeat.members.length);
      if (repeat) this.actions.show(repeat, instance as Group);
    };
    const follow = (others: typeof users) => () => {
      const [next] = at && !isGroup(at.member) ? others(at.member.node, this.tree) : [];
      if (next) this.goTo({ node: next.id }, true);
    };
    const direction = DIRECTIONS[event.key];
    const keys: Record<string, () => void> = {
      Enter: () => at?.element.click(),
      " ": () => at?.element.click(),
      Backspace: () => framed[0] && this.actions.toggle(framed[0]),
      c: () => at?.element.querySelector("button")?.click(),
      p: follow(producers),
      u: follow(users),
      "[": turn(-1),
      "]": turn(1),
      "+": () => this.camera.scaleBy(1.3),
      "-": () => this.camera.scaleBy(1 / 1.3),
      "0": () => this.fit(),
    };
    if (direction && event.shiftKey) this.camera.pan(-60 * direction[0], -60 * direction[1]);
    else if (direction) {
      const top = () => this.stops.reduce((a, b) => (b.grip.y < a.grip.y ? b : a));
      const next = at ? neighbour(at, this.stops, direction) : this.stops[0] && top();
      next?.element.focus({ preventScroll: true });
      if (next) this.camera.reveal(next.grip, 8);
    } else if (keys[event.key]) keys[event.key]();
    else return;
    event.preventDefault();
  }

  private resized(): void {
    if (!this.viewport.clientWidth) return;
    this.start();
    if (!this.picture) return;
    this.camera.resize(this.picture.layout);
    if (!this.camera.moved) this.camera.open(heart(this.picture));
  }

  /** What opens first depends on the pane's width and the page's font, known once it is shown. */
  private start(): Promise<void> {
    const room = Math.max(ROOM, this.viewport.clientHeight);
    const scale = (layout: Size) => this.camera.scaleToFit(layout, room);
    this.first ??= this.present(
      firstPicture(this.tree, this.folding, (scene) => this.compose(scene), scale),
    ).then(() => {
      this.resized();
      this.reveal();
    });
    return this.first;
  }

  private compose(scene: Scene): Promise<Picture> {
    return compose(scene, this.layouter, this.font());
  }

  private font(): string {
    return getComputedStyle(this.el).fontFamily || "sans-serif";
  }

  private redraw(): Promise<void> {
    return this.present(this.compose(buildScene(this.tree, this.folding)));
  }

  /** Draws again around a group that changed, which stays where it was on screen. */
  private async rearrange(group: Group): Promise<void> {
    const before = this.stopOf(group)?.rect;
    this.viewport.focus({ preventScroll: true });
    await this.redraw();
    const after = this.stopOf(group);
    if (!before || !after) return;
    const top = ({ x, y, width }: Rect) => ({ x: x + width / 2, y });
    this.camera.follow(top(before), top(after.rect));
    this.camera.reveal(after.rect, 8);
    if (document.activeElement === this.viewport) after.element.focus({ preventScroll: true });
  }

  private async present(coming: Promise<Picture>): Promise<void> {
    this.message.textContent = "Laying out…";
    try {
      this.picture = await coming;
    } catch (error) {
      this.message.textContent = `This graph can't be laid out (${error}). Its text still works.`;
      return;
    }
    this.message.textContent = "";
    const { elements, stops } = draw(this.picture, this.font(), this.actions);
    if (this.world.contains(document.activeElement)) this.viewport.focus({ preventScroll: true });
    this.world.replaceChildren(...elements);
    this.camera.resize(this.picture.layout);
    this.stops = stops;
    this.marked = undefined;
    this.context.links.hover(null); // what was under the pointer is gone
    this.context.refresh();
  }
}
