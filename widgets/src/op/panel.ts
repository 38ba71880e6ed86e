// Holds one operator's page at a time: alone, below the index, or below the explorer.

import { button, el } from "../dom";
import { Links } from "../links";
import type { Trace } from "../messages";
import type { Context } from "../pane";
import type { Path, Requests } from "../requests";
import type { Page } from "./messages";
import { PageView } from "./page";

/** The widget's `selection`: the page and tab in view. */
export interface Chosen {
  op: string;
  tab: string;
}

export class OpPanel {
  readonly el = el("div", "kx-op");
  onChoose = (_chosen: Partial<Chosen>) => {};
  private readonly context: Context;
  private view?: PageView;
  private latest?: Path;

  constructor(
    requests: Requests,
    private readonly closable: boolean,
  ) {
    // Nothing on a page links to the user's lines.
    const links = new Links({ sources: [], origins: [] } as unknown as Trace);
    this.context = { links, requests, hideBoilerplate: true, refresh() {}, openLayout() {} };
  }

  show(page: Page): void {
    this.dispose();
    this.view = new PageView(this.context, page, (name) => this.open(["op", name]));
    this.view.onChoose = () => this.tell();
    this.el.replaceChildren(this.header(el("b", "", page.name), page.kind), this.view.el);
  }

  /** Shows what was chosen elsewhere, without calling `onChoose`. */
  async follow({ op, tab }: Partial<Chosen>): Promise<void> {
    if (op && op !== this.view?.page.name) await this.open(["op", op], false);
    if (this.closable && !op && !tab) this.close();
    else this.view?.choose(tab);
  }

  /** The page that is there stays until the next has come, so that the notebook doesn't jump. */
  async open(path: Path, tell = true): Promise<void> {
    this.latest = path;
    const status = el("span", "", "Opening");
    const waiting = this.header(el("b", "", `${path[1]}`.replace("jax::", "")), status);
    if (this.el.firstChild) this.el.firstChild.replaceWith(waiting);
    else this.el.append(waiting);
    try {
      const asked = this.context.requests.ask<Page>(path, (step) => status.replaceChildren(step));
      const page = await asked.answer;
      if (this.latest !== path) return;
      this.show(page);
    } catch (error) {
      if (this.latest !== path) return;
      this.dispose();
      this.el.replaceChildren(this.header("", (error as Error).message));
    }
    if (!tell) return;
    this.tell();
    this.el.scrollIntoView({ block: "nearest" });
  }

  dispose(): void {
    this.view?.dispose();
    this.view = undefined;
  }

  private tell(): void {
    this.onChoose(this.view ? { op: this.view.page.name, tab: this.view.tab } : {});
  }

  private close(): void {
    this.latest = undefined;
    this.dispose();
    this.el.replaceChildren();
    this.el.remove();
  }

  private header(title: HTMLElement | string, note: HTMLElement | string): HTMLElement {
    const close = () => {
      this.close();
      this.tell();
    };
    const closer = this.closable && button("×", close, "Close this page");
    return el("div", "kx-op-header", title, el("span", "kx-dim", note), closer);
  }
}
