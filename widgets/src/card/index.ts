// The anywidget entry point for a card: HTML that Python has escaped, with rows to select.

import type { RenderProps } from "@anywidget/types";
import { frame, staticHider } from "../dom";
import { isAlive } from "../requests";
import { synced } from "../synced";
import { widget } from "../widget";

function render({ model, el: output }: RenderProps): () => void {
  const card = frame();
  card.classList.add("kx-live-card");
  card.tabIndex = -1;
  const all = (selector: string) => [...card.querySelectorAll<HTMLElement>(selector)];
  const rows = () => all("[data-select]:not(button)");
  const isChosen = ({ dataset }: HTMLElement) =>
    JSON.stringify(JSON.parse(dataset.select ?? "0")) === JSON.stringify(model.get("selection"));
  const mark = () => {
    const stop = rows().find(isChosen) ?? rows()[0]; // one tab stop, and arrows for the rest
    for (const row of rows()) {
      row.ariaSelected = `${isChosen(row)}`;
      row.tabIndex = row === stop ? 0 : -1;
    }
  };
  const draw = () => {
    const top = all("[data-scrolls]")[0]?.scrollTop ?? 0;
    const focused = card.contains(document.activeElement);
    const row = document.activeElement?.closest<HTMLElement>("[data-select]:not(button)");
    card.innerHTML = model.get("html");
    for (const scroller of all("[data-scrolls]")) scroller.scrollTop = top;
    mark();
    const again = rows().find(({ dataset }) => dataset.select === row?.dataset.select);
    if (focused) (again ?? card).focus({ preventScroll: true });
  };
  const tell = synced<object>(model, mark);
  const select = (element?: HTMLElement) => {
    if (!isAlive(model)) return;
    tell(!element || isChosen(element) ? {} : JSON.parse(element.dataset.select ?? "{}"));
    mark();
  };
  card.onclick = ({ target }) => {
    const element = (target as Element).closest<HTMLElement>("[data-select], [data-send]");
    if (element?.dataset.select) select(element);
    else if (element) model.send({});
  };
  card.onkeydown = (event) => {
    const row = event.target as HTMLElement;
    const at = rows().indexOf(row);
    const by = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (event.key === "Escape") select();
    else if (at >= 0 && by) rows()[at + by]?.focus();
    else if (at >= 0 && ["Enter", " "].includes(event.key)) select(row);
    else return;
    event.preventDefault();
    event.stopPropagation();
  };
  model.on("change:html", draw);
  draw();
  output.append(card, staticHider(model.get("mark")));
  // No event tells a widget that its kernel has gone.
  const pulse = setInterval(() => card.classList.toggle("kx-kernel-gone", !isAlive(model)), 500);
  return () => clearInterval(pulse);
}

export default widget(render);
