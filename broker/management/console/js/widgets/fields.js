// The fields of forms.
import { html, nothing, repeat } from "../lit.js";
import { chosenVhost, session } from "../session.js";
import "./pair-editor.js";

/** By field name. Throws, in words, if a field cannot be read. */
export function valuesOf(form) {
  const read = (field) => (field.type === "checkbox" ? field.checked : (field.files?.[0] ?? field.value));
  return Object.fromEntries(
    [...form.querySelectorAll("[data-field]")].map((field) => [field.dataset.field, read(field)]),
  );
}

const hintOf = (name, hint) => (hint ? html`<small id="hint-${name}">${hint}</small>` : nothing);
const describedBy = (name, hint) => (hint ? `hint-${name}` : nothing);

const field = (name, label, hint, control) =>
  html`<div class="field"><label for="field-${name}">${label}</label>${control}${hintOf(name, hint)}</div>`;

export const text = (
  name,
  label,
  { value = "", hint, required, fixed, type = "text", autocomplete = "off", min } = {},
) =>
  field(
    name,
    label,
    hint,
    html`<input
      id="field-${name}"
      data-field=${name}
      type=${type}
      value=${value}
      min=${min ?? nothing}
      ?required=${required}
      ?readonly=${fixed}
      autocomplete=${autocomplete}
      autocapitalize="off"
      spellcheck="false"
      aria-describedby=${describedBy(name, hint)}
    />`,
  );

export const number = (name, label, settings) => text(name, label, { ...settings, type: "number" });

export const longText = (name, label) =>
  field(
    name,
    label,
    "",
    html`<textarea id="field-${name}" data-field=${name} rows="5" spellcheck="false"></textarea>`,
  );

/** A choice is a value, or [value, label]. */
export const options = (choices, chosen) =>
  repeat(
    choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice])),
    ([value]) => value,
    ([value, label]) => html`<option value=${value} .selected=${value === chosen}>${label}</option>`,
  );

export const select = (name, label, choices, { value, hint } = {}) =>
  field(
    name,
    label,
    hint,
    html`<select id="field-${name}" data-field=${name} aria-describedby=${describedBy(name, hint)}>
      ${options(choices, value)}
    </select>`,
  );

export const checkbox = (name, label, { value = false, hint } = {}) =>
  html` <div class="field">
    <label class="check">
      <input
        type="checkbox"
        data-field=${name}
        ?checked=${value}
        aria-describedby=${describedBy(name, hint)}
      />${label}
    </label>
    ${hintOf(name, hint)}
  </div>`;

/** `known` gives the type of each key that is suggested. */
export const pairList = (name, label, noun, { value = {}, known = {} } = {}) =>
  html` <fieldset class="field">
    <legend>${label}</legend>
    <pair-editor data-field=${name} .setup=${{ noun, known, value }}></pair-editor>
  </fieldset>`;

export const sideBySide = (...fields) => html`<div class="side-by-side">${fields}</div>`;

/** A choice of vhost, unless one is given. */
export const vhostField = (vhost) =>
  vhost === undefined
    ? select("vhost", "Virtual host", session.vhosts, { value: chosenVhost() || "/" })
    : text("vhost", "Virtual host", { value: vhost, fixed: true });

export const commaList = (words) =>
  words
    .split(",")
    .map((word) => word.trim())
    .filter(Boolean);
