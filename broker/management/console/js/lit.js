// Templates. Whatever is put into one stays text, and a render touches only what changed.
export { html, noChange, nothing, render } from "../vendor/lit-html/lit-html.js";
export { keyed } from "../vendor/lit-html/directives/keyed.js";
export { repeat } from "../vendor/lit-html/directives/repeat.js";
export { Directive, directive } from "../vendor/lit-html/directive.js";
