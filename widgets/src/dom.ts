// Builds elements. Text only ever enters the page as text nodes, never as HTML.

type Child = Node | string | false | null | undefined;

export function el<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className = "",
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child): child is Node | string => Boolean(child)));
  return element;
}

const MUTED = "data-lm-suppress-shortcuts"; // JupyterLab's shortcuts skip an element that has this
const EDITING = /^([acvxyz]|Arrow.*|Home|End|Backspace|Delete)$/i;

/** Returns a widget's outermost element, in which only shortcuts such as Ctrl+S are the notebook's. */
export function frame(...children: Child[]): HTMLElement {
  const element = el("div", "kx-explorer", ...children);
  element.tabIndex = 0;
  // The notebook's shortcuts match `:focus` itself, before any ancestor can suppress them.
  const mute = (target: HTMLElement, isMuted: boolean) => {
    for (const other of element.querySelectorAll(`[${MUTED}]`)) other.removeAttribute(MUTED);
    for (const each of [element, target]) each.toggleAttribute(MUTED, isMuted);
  };
  element.addEventListener("focusin", ({ target }) => mute(target as HTMLElement, true));
  const press = ({ target, key, ctrlKey, metaKey }: KeyboardEvent) => {
    if (key === "Escape" && !(target instanceof HTMLInputElement && target.value)) {
      element.closest<HTMLElement>(".jp-Cell")?.focus({ preventScroll: true });
    }
    mute(target as HTMLElement, !(ctrlKey || metaKey) || EDITING.test(key));
  };
  element.addEventListener("keydown", press, { capture: true });
  return element;
}

/** Returns a style that hides the static view outside JupyterLab, where its own CSS hides it. */
export function staticHider(mark: string): HTMLElement {
  const selector = `[data-kx-static="${CSS.escape(mark)}"]:not(.jp-OutputArea *)`;
  return el("style", "", `${selector} { display: none; }`);
}

export function svg(tag: string, attributes: Record<string, string | number> = {}): SVGElement {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  return element;
}

export function button(label: string, onClick: () => void, title = ""): HTMLButtonElement {
  const element = el("button", "", label);
  element.type = "button";
  element.onclick = onClick;
  if (title) element.title = element.ariaLabel = title;
  return element;
}

/** A native menu. With a `prompt` it always shows that, and so acts as a button. */
export function menu(
  title: string,
  names: string[],
  onChoose: (name: string) => void,
  prompt = "",
): HTMLSelectElement {
  const element = el("select", "", ...names.map((name) => new Option(name, name)));
  element.title = element.ariaLabel = title;
  if (prompt) element.prepend(Object.assign(new Option(prompt, "", true, true), { hidden: true }));
  element.onchange = () => {
    const name = element.value;
    if (prompt) element.value = "";
    onChoose(name);
  };
  return element;
}

/** A row of buttons of which one is chosen. */
export class Tabs {
  readonly el: HTMLElement;
  private readonly buttons = new Map<string, HTMLElement>();

  constructor(className: string, names: string[], onChoose: (name: string) => void) {
    for (const name of names) {
      const tab = button(name, () => onChoose(name));
      tab.role = "tab";
      this.buttons.set(name, tab);
    }
    this.el = el("div", className, ...this.buttons.values());
    this.el.role = "tablist";
  }

  mark(chosen: string): void {
    for (const [name, tab] of this.buttons) tab.ariaSelected = `${name === chosen}`;
  }

  /** Marks the tabs that a saved page has nothing for. They still open, to say how to get it. */
  fade(isUnsaved: (name: string) => boolean): void {
    for (const [name, tab] of this.buttons) {
      const isFaded = tab.classList.toggle("kx-unsaved", isUnsaved(name));
      tab.title = isFaded ? "This wasn't computed when the page was saved" : "";
    }
  }
}

/** Returns a sentence as nodes, with whatever is between backticks as code. */
export function prose(message: string): (Node | string)[] {
  return message.split(/`([^`]+)`/).map((part, i) => (i % 2 ? el("code", "", part) : part));
}

const LONGEST_LINE = 2000; // a constant can be megabytes on one line

/** One highlighted line. "3k1_" is three characters of keyword, then one plain. */
export function code(line: string, spans = ""): HTMLElement {
  const characters = Array.from(line.slice(0, LONGEST_LINE)); // Python counts code points
  const element = el("span", "kx-code");
  let at = 0;
  for (const [, length, style] of spans.matchAll(/(\d+)(\D)/g)) {
    const text = characters.slice(at, at + Number(length)).join("");
    element.append(style === "_" ? text : el("span", `kx-${style}`, text));
    at += Number(length);
  }
  element.append(characters.slice(at).join(""));
  if (line.length > LONGEST_LINE)
    element.append(el("span", "kx-c", " … (Copy and Download have the rest)"));
  return element;
}

/** Scrolls a pane to an element. Unlike scrollIntoView, this never moves the notebook. */
export function scrollWithin(scroller: HTMLElement, item: HTMLElement, header = 0): void {
  const outer = scroller.getBoundingClientRect();
  const inner = item.getBoundingClientRect();
  if (inner.top < outer.top + header || inner.bottom > outer.bottom) {
    scroller.scrollTop += inner.top - outer.top - Math.max(header, outer.height / 3);
  }
}
