import { unbind } from "../forms/bindings.js";
import { html, nothing } from "../lit.js";
import { exchangeLink, queueLink } from "./links.js";
import { inPages } from "./paging.js";
import { button, code, pairs, tag } from "./parts.js";
import { actionsColumn, column, table } from "./table.js";

export const FROM = column("From", (binding) => exchangeLink(binding.vhost, binding.source));

export const TO = column("To", ({ vhost, destination, destination_type: type }) =>
  type === "queue"
    ? queueLink(vhost, destination)
    : html`${exchangeLink(vhost, destination)} ${tag("exchange")}`,
);

const keyAndArguments = (binding) =>
  html`${code(binding.routing_key)}${Object.keys(binding.arguments ?? {}).length ? pairs(binding.arguments) : nothing}`;

const key = (one) => JSON.stringify([one.source, one.destination_type, one.destination, one.properties_key]);

export function bindingsTable(bindings, otherEnd, query, empty) {
  const columns = [
    otherEnd,
    column("Routing key", keyAndArguments),
    actionsColumn((binding) => [binding.source !== "" && button("Unbind", () => unbind(binding), "quiet")]),
  ];
  return inPages(bindings, query, otherEnd.label.toLowerCase(), (rows) =>
    table(rows, columns, { key, empty }),
  );
}
