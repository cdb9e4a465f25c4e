// Edits a table of typed values: arguments, headers, or a policy's definition.
import { quoted } from "../format.js";
import { isNumber, parseJson } from "../json.js";
import { html, render, repeat } from "../lit.js";

const TYPES = {
  text: { label: "Text" },
  number: { label: "Number", fits: isNumber, expected: "a number" },
  boolean: { label: "Boolean", fits: (value) => typeof value === "boolean", expected: "true or false" },
  json: { label: "JSON", fits: () => true, expected: "valid JSON" },
};
let editors = 0;

function toRow([key, value]) {
  if (typeof value === "string") return { key, text: value, type: "text" };
  return {
    key,
    text: JSON.stringify(value),
    type: ["number", "boolean", "json"].find((type) => TYPES[type].fits(value)),
  };
}

function toEntry({ key, text, type }) {
  if (!key) throw new Error(`The value ${quoted(text)} has no name.`);
  if (type === "text") return [key, text];
  try {
    const value = parseJson(text);
    if (TYPES[type].fits(value)) return [key, value];
  } catch {
    // Reported below, with the key.
  }
  throw new Error(`The value of ${quoted(key)} must be ${TYPES[type].expected}.`);
}

class PairEditor extends HTMLElement {
  #listId = `known-keys-${editors++}`;
  #rows;
  #noun;
  #known;

  /** Only the first counts, so that a refresh of the page leaves the person's edits alone. */
  set setup({ noun, known, value }) {
    if (this.#rows) return;
    [this.#noun, this.#known, this.#rows] = [noun, known, Object.entries(value).map(toRow)];
    this.#draw();
  }

  get value() {
    const entries = this.#rows.filter((row) => row.key || row.text).map(toEntry);
    const repeated = entries.find(([key], index) => entries.findIndex(([other]) => other === key) !== index);
    if (repeated) throw new Error(`${quoted(repeated[0])} is given twice.`);
    return Object.fromEntries(entries);
  }

  #add() {
    this.#rows.push({ key: "", text: "", type: "text" });
    this.#draw();
    [...this.querySelectorAll("input[list]")].at(-1).focus();
  }

  #remove(row) {
    this.#rows = this.#rows.filter((other) => other !== row);
    this.#draw();
    this.querySelector(":scope > button").focus();
  }

  #rename(row, input) {
    row.key = input.value;
    if (Object.hasOwn(this.#known, row.key)) row.type = this.#known[row.key];
    input.parentElement.querySelector("select").value = row.type;
  }

  #line(row) {
    const noun = this.#noun;
    return html`<div class="pair">
      <input
        aria-label="Name of ${noun}"
        placeholder="Name"
        list=${this.#listId}
        value=${row.key}
        autocapitalize="off"
        spellcheck="false"
        @input=${(event) => this.#rename(row, event.target)}
      />
      <input
        aria-label="Value of ${noun}"
        placeholder="Value"
        value=${row.text}
        autocapitalize="off"
        spellcheck="false"
        @input=${(event) => (row.text = event.target.value)}
      />
      <select aria-label="Type of ${noun}" @change=${(event) => (row.type = event.target.value)}>
        ${Object.entries(TYPES).map(([type, { label }]) => html`<option value=${type} ?selected=${type === row.type}>${label}</option>`)}
      </select>
      <button type="button" class="quiet" aria-label="Remove ${noun}" @click=${() => this.#remove(row)}>
        ✕
      </button>
    </div>`;
  }

  #draw() {
    const content = html`${repeat(
        this.#rows,
        (row) => row,
        (row) => this.#line(row),
      )}
      <button type="button" class="quiet" @click=${() => this.#add()}>+ Add ${this.#noun}</button>
      <datalist id=${this.#listId}>
        ${Object.keys(this.#known).map((key) => html`<option value=${key}></option>`)}
      </datalist>`;
    render(content, this);
  }
}

customElements.define("pair-editor", PairEditor);
