// Finds objects of every kind by a part of their name.
import { queryString } from "../address.js";
import * as api from "../api.js";
import { count, quoted } from "../format.js";
import { html } from "../lit.js";
import { may, session } from "../session.js";
import {
  connectionLink,
  exchangeLink,
  policyLink,
  queueLink,
  userLink,
  vhostLink,
} from "../widgets/links.js";
import { card, heading, note } from "../widgets/parts.js";
import { column, countColumn, table } from "../widgets/table.js";

const SHOWN = 8;
const KINDS = [
  {
    path: "queues",
    title: "Queues",
    link: (row) => queueLink(row.vhost, row.name),
    extra: countColumn("Messages", "messages"),
  },
  { path: "exchanges", title: "Exchanges", link: (row) => exchangeLink(row.vhost, row.name) },
  { path: "connections", title: "Connections", link: (row) => connectionLink(row.name) },
  { path: "policies", title: "Policies", link: (row) => policyLink(row.vhost, row.name) },
  { path: "vhosts", title: "Virtual hosts", link: (row) => vhostLink(row.name), needs: "administrator" },
  { path: "users", title: "Users", link: (row) => userLink(row.name), needs: "administrator" },
];

async function searchIn(kind, name) {
  const found = await api.get(kind.path, {
    name,
    page: 1,
    page_size: SHOWN,
    sort: "name",
    columns: "name,vhost,messages",
  });
  return { ...kind, rows: found.items, total: found.filtered_count };
}

function results({ path, title, link, extra, rows, total }, name) {
  const where = (row) =>
    row.vhost && session.vhosts.length > 1
      ? html` <small class="vhost">in&nbsp;<bdi>${row.vhost}</bdi></small>`
      : "";
  const more =
    total > rows.length && html`<a href="#/${path}${queryString({ name })}">See all ${count(total)}</a>`;
  return card(title, table(rows, [column("Name", (row) => html`${link(row)}${where(row)}`), extra]), more);
}

export const searchPage = {
  title: () => "Search",
  async load({ query }) {
    const kinds = query.q ? KINDS.filter((kind) => !kind.needs || may(kind.needs)) : [];
    return (await Promise.all(kinds.map((kind) => searchIn(kind, query.q)))).filter((kind) => kind.total);
  },
  view: (kinds, { query }) =>
    html` ${heading(query.q ? `Search for ${quoted(query.q)}` : "Search")}
    ${
      kinds.length
        ? kinds.map((kind) => results(kind, query.q))
        : html`<section class="card">
            ${note(query.q ? "Nothing has such a name." : "Type a part of a name above.")}
          </section>`
    }`,
};
