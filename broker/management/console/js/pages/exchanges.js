import * as api from "../api.js";
import { MISSING, yesNo } from "../format.js";
import { bind } from "../forms/bindings.js";
import { addExchange, deleteExchange } from "../forms/exchanges.js";
import { publishToExchange } from "../forms/publish.js";
import { html, nothing } from "../lit.js";
import { chosenVhost } from "../session.js";
import { bindingsTable, FROM, TO } from "../widgets/bindings.js";
import { EXCHANGE_RATES, rateChart, samplesQuery } from "../widgets/charts.js";
import { findingsCard } from "../widgets/findings.js";
import { addressOf, exchangeLabel, exchangeLink, policyLink } from "../widgets/links.js";
import { loadPage, pagedTable } from "../widgets/paging.js";
import { button, card, facts, heading, note, pairs, tabs, tag, tags } from "../widgets/parts.js";
import { column, rateColumn, vhostLine } from "../widgets/table.js";

const FIELDS = [
  "name,vhost,type,durable,auto_delete,internal,policy",
  "message_stats.publish_in_details.rate,message_stats.publish_out_details.rate",
].join();

const features = (exchange) =>
  tags([
    !exchange.durable && "transient",
    exchange.auto_delete && "auto-delete",
    exchange.internal && "internal",
    exchange.policy && `policy ${exchange.policy}`,
  ]);

const COLUMNS = [
  column(
    "Name",
    (exchange) => html`${exchangeLink(exchange.vhost, exchange.name)}${vhostLine(exchange)}`,
    "",
    "name",
  ),
  column("Type", (exchange) => exchange.type, "", "type"),
  column("Features", features, "secondary"),
  rateColumn("In", "publish_in"),
  rateColumn("Out", "publish_out"),
];

export const exchangesPage = {
  section: "exchanges",
  byVhost: true,
  title: () => "Exchanges",
  load: ({ query }) => loadPage(api.inVhost("exchanges", chosenVhost()), query, FIELDS),
  view: (found, { query }) =>
    html` ${heading("Exchanges", { buttons: [button("Add exchange", addExchange, "primary")] })}
    ${pagedTable(found, COLUMNS, query, "exchanges")}`,
};

const builtIn = ({ name }) => name === "" || name.startsWith("amq.");

export const exchangeTop = (exchange, tab) =>
  html` ${heading(exchangeLabel(exchange.name), {
    back: ["#/exchanges", "Exchanges"],
    about: [html`Virtual host <bdi>${exchange.vhost}</bdi>`, tag(exchange.type), features(exchange)],
    buttons: [
      !exchange.internal && button("Publish", () => publishToExchange(exchange)),
      !builtIn(exchange) && button("Delete", () => deleteExchange(exchange), "danger"),
    ],
  })}
  ${tabs(tab, [
    [addressOf.exchange(exchange), "Summary"],
    [`${addressOf.exchange(exchange)}/route`, "Test a route"],
  ])}`;

const bindingCards = ({ vhost, name }, outgoing, incoming, query) =>
  html` ${card(
    "Bindings",
    bindingsTable(outgoing, TO, query, "None, so it routes nothing by itself."),
    button("Add binding", () => bind({ vhost, source: name }), "quiet"),
  )}
  ${incoming.length ? card("Bindings from other exchanges", bindingsTable(incoming, FROM, query)) : nothing}`;

export const exchangePage = {
  section: "exchanges",
  title: ({ name }) => exchangeLabel(name),
  load({ vhost, name }) {
    const where = api.exchangePath(vhost, name);
    // The default exchange has a binding for each queue, and the page needs none of them.
    const bindings = (end) => (name === "amq.default" ? [] : api.get(`${where}/bindings/${end}`));
    return Promise.all([
      api.get(where, samplesQuery(["msg_rates"])),
      bindings("source"),
      bindings("destination"),
    ]);
  },
  view: ([exchange, outgoing, incoming], { findings, query }) =>
    html` ${exchangeTop(exchange, "Summary")} ${findingsCard(findings, "exchange", exchange)}
    ${rateChart(exchange, EXCHANGE_RATES)}
    ${
      exchange.name
        ? bindingCards(exchange, outgoing, incoming, query)
        : card(
            "Bindings",
            note("Every queue is bound to the default exchange, with its name as the routing key."),
          )
    }
    ${card(
      "Details",
      facts([
        ["Durable", yesNo(exchange.durable)],
        ["Auto-delete", yesNo(exchange.auto_delete)],
        ["Internal", yesNo(exchange.internal)],
        ["Policy", exchange.policy ? policyLink(exchange.vhost, exchange.policy) : MISSING],
        ["Arguments", pairs(exchange.arguments)],
      ]),
    )}`,
};
