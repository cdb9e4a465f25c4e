// A table. A column is { label, cell(row), sort, kind }. Its kind is any of "number", "optional" (left
// out of a narrow window) and "secondary" (left out on a phone).
import { count, rate } from "../format.js";
import { html, nothing, repeat } from "../lit.js";
import { manyVhosts } from "../session.js";
import { actions, note } from "./parts.js";

export const column = (label, cell, kind = "", sort = undefined) => ({ label, cell, kind, sort });

export const countColumn = (label, field, kind = "", format = count) =>
  column(label, (row) => format(row[field]), `number ${kind}`, field);

export const rateOf = (object, counter) => object.message_stats?.[`${counter}_details`]?.rate;

export const rateColumn = (label, counter, kind = "") =>
  column(
    label,
    (row) => rate(rateOf(row, counter)),
    `number ${kind}`,
    `message_stats.${counter}_details.rate`,
  );

/** Beside a name, so that it is seen at every width. */
export const vhostLine = (row) =>
  manyVhosts() ? html` <small class="vhost">in&nbsp;<bdi>${row.vhost}</bdi></small>` : nothing;

export const actionsColumn = (buttons) =>
  column(html`<span class="unseen">Actions</span>`, (row) => actions(buttons(row)), "row-actions");

function head({ label, kind, sort }, order) {
  if (!sort || !order) return html`<th scope="col" class=${kind}>${label}</th>`;
  const inUse = order.sort === sort;
  // With numbers, the largest are the ones of interest.
  const reverse = inUse ? !order.reverse : kind.includes("number");
  return html`<th
    scope="col"
    class=${kind}
    aria-sort=${inUse ? (order.reverse ? "descending" : "ascending") : nothing}
  >
    <button @click=${() => order.change(sort, reverse)}>
      ${label}${inUse ? html`<span aria-hidden="true">${order.reverse ? "↓" : "↑"}</span>` : nothing}
    </button>
  </th>`;
}

const byName = (row) => JSON.stringify([row.vhost, row.name]);

export function table(rows, wantedColumns, { empty = "None.", key = byName, order } = {}) {
  if (!rows.length) return note(empty);
  const columns = wantedColumns.filter(Boolean);
  const line = (row) =>
    html`<tr>
      ${columns.map(({ kind, cell }) => html`<td class=${kind}>${cell(row)}</td>`)}
    </tr>`;
  return html`<div class="scroller">
    <table>
      <thead>
        <tr>
          ${columns.map((one) => head(one, order))}
        </tr>
      </thead>
      <tbody>
        ${repeat(rows, key, line)}
      </tbody>
    </table>
  </div>`;
}
