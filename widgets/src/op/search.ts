// The index: a search box over every operator's name and summary.

import { button, el, Tabs } from "../dom";
import { count } from "../format";
import { matches } from "./matches";
import type { Listed } from "./messages";

const TITLES: Record<string, string> = { jax: "JAX", torch: "PyTorch" };
const BATCH = 100; // rows added at a time, as the list is scrolled

export class Search {
  readonly el: HTMLElement;
  private readonly box = el("input");
  private readonly tally = el("span", "kx-dim");
  private readonly list = el("div", "kx-op-list");
  private readonly tabs: Tabs;
  private framework = "All";
  private found: Listed[] = [];

  constructor(
    private readonly entries: Listed[],
    private readonly open: (name: string) => void,
  ) {
    const placeholder = "Search operators";
    Object.assign(this.box, { type: "search", placeholder, ariaLabel: placeholder });
    const frameworks = new Set(entries.map(([, framework]) => TITLES[framework]));
    this.tabs = new Tabs("kx-switch", ["All", ...frameworks], (name) => {
      this.framework = name;
      this.filter();
    });
    this.el = el(
      "div",
      "",
      el("div", "kx-op-header", this.box, this.tabs.el, this.tally),
      this.list,
    );
    this.box.oninput = () => this.filter();
    this.el.onkeydown = (event) => this.key(event);
    this.list.onscroll = () => {
      const { scrollTop, scrollHeight, clientHeight } = this.list;
      if (scrollHeight - scrollTop < 3 * clientHeight) this.extend();
    };
    this.filter();
  }

  private key(event: KeyboardEvent): void {
    const from = event.target as HTMLElement;
    const first = this.list.querySelector("button");
    if (from !== this.box && from.parentElement !== this.list) return;
    if (event.key === "Enter" && from === this.box) first?.click();
    else if (event.key === "ArrowDown") {
      (from === this.box ? first : (from.nextElementSibling as HTMLElement))?.focus();
    } else if (event.key === "ArrowUp" && from !== this.box) {
      ((from.previousElementSibling as HTMLElement) ?? this.box).focus();
    } else return;
    event.preventDefault();
  }

  private filter(): void {
    const chosen = ([, framework]: Listed) => ["All", TITLES[framework]].includes(this.framework);
    const { found, exact } = matches(this.entries.filter(chosen), this.box.value);
    this.found = found;
    this.tabs.mark(this.framework);
    this.tally.textContent =
      exact || !found.length
        ? count(found.length, "operator")
        : `No match, but ${count(found.length, "similar name")}`;
    this.list.replaceChildren();
    this.list.scrollTop = 0;
    this.extend();
  }

  private extend(): void {
    const shown = this.list.childElementCount;
    for (const [name, framework, summary, functions] of this.found.slice(shown, shown + BATCH)) {
      // A bare name could be either framework's.
      const row = button("", () => this.open(framework === "jax" ? `jax::${name}` : name));
      const use = functions.length > 0 && `Does the work of ${functions.join(", ")}`;
      const about = [summary, use].filter(Boolean).join(". ");
      const notes = [TITLES[framework], about].map((text) => el("span", "kx-dim", text));
      row.append(el("code", "", name), ...notes);
      this.list.append(row);
    }
  }
}
