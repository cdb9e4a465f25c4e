// The permissions of one user, of one vhost, or of all.
import * as api from "../api.js";
import {
  clearPermission,
  clearTopicPermission,
  setPermission,
  setTopicPermission,
} from "../forms/permissions.js";
import { html } from "../lit.js";
import { exchangeLink, userLink, vhostLink } from "./links.js";
import { inPages } from "./paging.js";
import { button, card, code } from "./parts.js";
import { actionsColumn, column, table } from "./table.js";

/** `under` is the path of a user or a vhost, with its slash. */
export async function loadPermissions(under = "") {
  const [plain, topics] = await Promise.all([
    api.get(`${under}permissions`),
    api.get(`${under}topic-permissions`),
  ]);
  return { plain, topics };
}

const key = (entry) => JSON.stringify([entry.user, entry.vhost, entry.exchange]);
const pattern = (value) => (value ? code(value) : html`<span class="muted">nothing</span>`);

/** A phone has no room for a column each, so there they stand under the name. */
const patternLines = (entry) =>
  html`<span class="on-phone">
    ${["exchange", "configure", "write", "read"].map((name) => (name in entry ? html`<small>${name} ${pattern(entry[name])}</small>` : ""))}
  </span>`;

const patternColumns = (...labels) =>
  labels.map((label) => column(label, (entry) => pattern(entry[label.toLowerCase()]), "secondary"));

/** `known` names the user or the vhost that all entries share. */
export function permissionCards({ plain, topics }, known, query) {
  const subject = [
    !known.user && column("User", (entry) => html`${userLink(entry.user)}${patternLines(entry)}`),
    !known.vhost &&
      column(
        "Virtual host",
        (entry) => html`${vhostLink(entry.vhost)}${known.user ? patternLines(entry) : ""}`,
      ),
  ];
  const list = (entries, parameter, columns, [set, clear], empty) => {
    const buttons = actionsColumn((entry) => [
      button("Edit", () => set(entry), "quiet"),
      button("Remove", () => clear(entry), "quiet"),
    ]);
    return inPages(entries, query, parameter, (rows) =>
      table(rows, [...subject, ...columns, buttons], { key, empty }),
    );
  };
  const exchange = column("Exchange", (entry) => exchangeLink(entry.vhost, entry.exchange), "secondary");
  return [
    card(
      "Permissions",
      list(
        plain,
        "permissions",
        patternColumns("Configure", "Write", "Read"),
        [setPermission, clearPermission],
        "None, so no client can connect.",
      ),
      button("Set permissions", () => setPermission(known), "quiet"),
    ),
    card(
      "Topic permissions",
      list(
        topics,
        "topics",
        [exchange, ...patternColumns("Write", "Read")],
        [setTopicPermission, clearTopicPermission],
        "None, so every routing key is allowed.",
      ),
      button("Set topic permissions", () => setTopicPermission(known), "quiet"),
    ),
  ];
}
