// The small pieces that pages are made of.
import { MISSING, plain } from "../format.js";
import { html, nothing } from "../lit.js";

const STATE_TONES = {
  running: "good",
  flow: "warning",
  blocking: "warning",
  blocked: "critical",
  down: "critical",
  crashed: "critical",
  stopped: "critical",
  minority: "critical",
};

/** Lets a list leave an entry out with `condition && entry`. */
const present = (entries) => entries.filter(Boolean);

export const tag = (label, tone = "") => html`<span class="tag ${tone}">${label}</span>`;

export const tags = (labels) =>
  present(labels).length
    ? html`<span class="tags">${present(labels).map((label) => tag(label))}</span>`
    : nothing;

export const state = (word, tone = STATE_TONES[word]) =>
  word ? html`<span class="state ${tone}">${word}</span>` : MISSING;

export const note = (words) => html`<p class="note">${words}</p>`;

export const problemBox = (words) => (words ? html`<p class="problem" role="alert">${words}</p>` : nothing);

export const button = (label, act, look = "") =>
  html`<button type="button" class=${look} @click=${() => act()}>${label}</button>`;

export const actions = (buttons) => html`<div class="actions">${buttons.map((one) => one || nothing)}</div>`;

export const heading = (title, { back, about = [], buttons = [] } = {}) =>
  html` <div class="heading">
    <div>
      ${back && html`<a class="back" href=${back[0]}>${back[1]}</a>`}
      <h1><bdi>${title}</bdi></h1>
      ${about.length ? html`<div class="about">${present(about).map((one) => html`<span>${one}</span>`)}</div>` : nothing}
    </div>
    ${buttons.length ? actions(buttons) : nothing}
  </div>`;

export const tabs = (current, entries) =>
  html` <nav class="tabs" aria-label="Views">
    ${entries.map(([href, label]) => html`<a href=${href} aria-current=${label === current ? "page" : nothing}>${label}</a>`)}
  </nav>`;

export const card = (title, body, control) =>
  html` <section class="card" aria-label=${title}>
    <header>
      <h2>${title}</h2>
      ${control || nothing}
    </header>
    ${body}
  </section>`;

export const columns = (...cards) => html`<div class="columns">${cards}</div>`;

export const figures = (entries) =>
  html` <dl class="card figures">
    ${present(entries).map(
      ([label, value]) =>
        html`<div>
          <dt>${label}</dt>
          <dd>${value}</dd>
        </div>`,
    )}
  </dl>`;

export const facts = (entries) =>
  html` <dl class="facts">
    ${present(entries).map(
      ([label, value]) =>
        html`<dt>${label}</dt>
          <dd>${value ?? MISSING}</dd>`,
    )}
  </dl>`;

export const code = (value) => html`<code>${plain(value)}</code>`;

export function pairs(table) {
  const entries = Object.entries(table ?? {});
  const lines = entries.map(
    ([key, value]) => html`<code><span class="muted">${key}:</span> ${plain(value)}</code>`,
  );
  return entries.length ? html`<div class="pairs">${lines}</div>` : MISSING;
}

/** `share` is how much of the way to a limit is gone. */
export function gauge(label, share, alarm = false) {
  const tone = alarm ? "critical" : share >= 0.8 ? "warning" : "";
  const value = Number.isFinite(share) ? share : 0;
  return html`<span class="gauge"
    ><span>${label}</span><progress class=${tone} value=${value} aria-hidden="true"></progress
  ></span>`;
}
