// What is wrong, in the broker's own sentences.
import { duration } from "../format.js";
import { html, nothing, repeat } from "../lit.js";
import { may } from "../session.js";
import { addressOf } from "./links.js";
import { card, state, tag } from "./parts.js";

function objectLink(object) {
  const reachable = object.type in addressOf && (object.type !== "node" || may("monitoring"));
  return reachable ? html`<a href=${addressOf[object.type](object)}>Open ${object.type}</a>` : nothing;
}

const finding = ({ severity, summary, remedy, object, since }, linked) =>
  html` <li class="finding">
    ${tag(severity, severity)}
    <div>
      <p class="what">${summary}</p>
      <p class="muted">
        ${remedy} <span class="since">Seen for ${duration(Math.max(Date.now() - since, 1000))}.</span>
      </p>
    </div>
    ${linked ? objectLink(object) : nothing}
  </li>`;

export const findingList = (findings, { linked = true } = {}) =>
  html`<ol>
    ${repeat(
      findings,
      (one) => one.id,
      (one) => finding(one, linked),
    )}
  </ol>`;

export const allClear = html` <section class="card all-clear" aria-label="Findings">
  <strong>${state("Nothing needs attention", "good")}</strong>
  <span class="muted"
    >No stuck consumer, growing backlog, dropped message or blocked publisher was found.</span
  >
</section>`;

const findingsAbout = (findings, type, { vhost, name }) =>
  findings.filter(
    ({ object }) => object.type === type && object.name === name && (!object.vhost || object.vhost === vhost),
  );

/** For the page of one object. */
export function findingsCard(findings, type, object) {
  const own = findingsAbout(findings, type, object);
  return own.length ? card("Needs attention", findingList(own, { linked: false })) : nothing;
}

/** An object's state alone may look healthy while something is wrong with it. */
export function stateWithFindings(findings, type, row) {
  const [worst] = findingsAbout(findings, type, row);
  const looksHealthy = ["running", "idle"].includes(row.state);
  return worst && looksHealthy
    ? html`<span title=${worst.summary}>${state("attention", worst.severity)}</span>`
    : state(row.state);
}
