// What the explorer asks of whatever it shows beside the source, and a pane that holds others.

import { el } from "./dom";
import type { Links, Origins, Selection } from "./links";
import type { GraphNode, Kernel } from "./messages";
import type { Requests } from "./requests";

/** A place that a search found: a node, a line of text or both, in a tab or in a kernel. */
export interface Spot {
  tab?: string;
  kernel?: number;
  /** One of that kernel's later stages. */
  stage?: string;
  node?: number;
  line?: number;
}

export interface Context {
  links: Links;
  /** The nodes that match the search. */
  found?: Set<GraphNode>;
  requests: Requests;
  hideBoilerplate: boolean;
  /** A pane calls this when its height or status has changed. */
  refresh(): void;
  /** Tells Python of a choice that pins nothing. */
  chose?(selection: Selection): void;
  /** Marks the source line of these operations and scrolls to it, without pinning them. */
  showSource?(origins: Origins): void;
  openLayout(label: string): void;
  /** Says why a request failed that has no pane of its own. */
  failed?(error: Error): void;
  /** Opens the configurations of the same kernel in the other targets' columns. */
  compare?(target: string, kernel: Kernel): void;
  /** A target's pane calls this when its outlook has arrived. */
  retargeted?(): void;
}

export interface Pane {
  readonly el: HTMLElement;
  /** The pixels that would show all of it. */
  height(): number;
  /** Lights what is hovered and pinned, and follows the boilerplate switch. */
  paint?(): void;
  /** Scrolls to the first pinned item, or by `step` to the next or previous one. */
  reveal?(step?: 1 | -1): void;
  /** Brings a spot into view and pins it. */
  goTo?(spot: Spot): void;
  status?(): string;
  dispose?(): void;
}

/** Shows one pane at a time. The others keep their scroll position, zoom and open groups. */
export class Deck implements Pane {
  readonly el = el("div", "kx-deck");
  private readonly panes = new Map<string, Pane>();
  private current?: Pane;

  constructor(protected readonly context: Context) {}

  show(key: string, create: () => Pane): void {
    const pane = this.panes.get(key) ?? create();
    if (!this.panes.has(key)) this.el.append(pane.el);
    this.panes.set(key, pane);
    for (const other of this.panes.values()) other.el.hidden = other !== pane;
    this.current = pane;
    if (!this.el.isConnected) return;
    this.context.refresh();
    if (this.context.links.pinned) pane.reveal?.();
  }

  /** Drops every pane but one, so that each is made again when it is next shown. */
  protected keepOnly(kept: string): void {
    for (const [key, pane] of this.panes) {
      if (key === kept) continue;
      pane.dispose?.();
      pane.el.remove();
      this.panes.delete(key);
    }
  }

  height(): number {
    return this.current?.height() ?? 0;
  }

  paint(): void {
    this.current?.paint?.();
  }

  reveal(step?: 1 | -1): void {
    this.current?.reveal?.(step);
  }

  goTo(spot: Spot): void {
    this.current?.goTo?.(spot);
  }

  status(): string {
    return this.current?.status?.() ?? "";
  }

  dispose(): void {
    for (const pane of this.panes.values()) pane.dispose?.();
  }
}

export function notice(message: string, ...actions: HTMLElement[]): Pane {
  return { el: el("div", "kx-notice", el("p", "", message), ...actions), height: () => 140 };
}
