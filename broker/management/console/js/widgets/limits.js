import { count } from "../format.js";
import { clearLimit, setLimit, VHOST_LIMITS } from "../forms/limits.js";
import { userLink, vhostLink } from "./links.js";
import { inPages } from "./paging.js";
import { button, card } from "./parts.js";
import { actionsColumn, column, table } from "./table.js";

/** `owner` is the name of the one user or vhost that the entries belong to, if there is one. */
export function limitsCard(title, kind, entries, query, owner) {
  const limits = entries.flatMap((entry) =>
    Object.entries(entry.value).map(([name, value]) => ({ [kind.owner]: entry[kind.owner], name, value })),
  );
  const columns = [
    !owner &&
      column(kind.label, (limit) => (kind === VHOST_LIMITS ? vhostLink(limit.vhost) : userLink(limit.user))),
    column("Limit", (limit) => limit.name),
    column("Value", (limit) => (limit.value < 0 ? "no limit" : count(limit.value)), "number"),
    actionsColumn((limit) => [
      button("Edit", () => setLimit(kind, limit), "quiet"),
      button("Remove", () => clearLimit(kind, limit), "quiet"),
    ]),
  ];
  const key = (limit) => JSON.stringify([limit[kind.owner], limit.name]);
  return card(
    title,
    inPages(limits, query, kind.owner, (rows) => table(rows, columns, { key, empty: "No limits." })),
    button("Set a limit", () => setLimit(kind, { [kind.owner]: owner }), "quiet"),
  );
}
