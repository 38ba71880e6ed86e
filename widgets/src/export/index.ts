// The script of a trace saved as a page: the explorer, with no notebook around it.

import type { RenderProps } from "@anywidget/types";
import explorer from "../index";
import { SavedModel } from "./model";

const dark = matchMedia("(prefers-color-scheme: dark)");
const theme = () => document.body.setAttribute("data-jp-theme-light", `${!dark.matches}`);
dark.addEventListener("change", theme);
theme();

const model = new SavedModel(JSON.parse(document.getElementById("kx-saved")?.textContent ?? ""));
explorer.render({ model, el: document.querySelector("main") } as unknown as RenderProps);
