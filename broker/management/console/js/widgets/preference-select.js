import { html } from "../lit.js";
import { prefer, preference } from "../preferences.js";
import { refresh } from "../refresh.js";
import { options } from "./fields.js";

export function preferenceSelect(name, label, choices, changed, shown = preference(name)) {
  function change(event) {
    prefer(name, event.target.value);
    changed?.();
    refresh();
  }
  return html`<select aria-label=${label} @change=${change}>
    ${options(choices, shown)}
  </select>`;
}
