import * as api from "../api.js";
import { count, rate } from "../format.js";
import { html, nothing } from "../lit.js";
import { may } from "../session.js";
import { lengthChart, MESSAGE_RATES, rateChart, samplesQuery } from "../widgets/charts.js";
import { allClear, findingList } from "../widgets/findings.js";
import { card, columns, figures, heading } from "../widgets/parts.js";
import { column, table } from "../widgets/table.js";
import { nodesTable } from "./nodes.js";

const FINDINGS_SHOWN = 5;

function findingsFirst(findings) {
  if (!findings.length) return allClear;
  const more =
    findings.length > FINDINGS_SHOWN && html`<a href="#/findings">See all ${count(findings.length)}</a>`;
  return card("Needs attention", findingList(findings.slice(0, FINDINGS_SHOWN)), more);
}

const totals = ({ queue_totals: messages = {}, object_totals: objects }) =>
  figures([
    ["Ready", count(messages.messages_ready)],
    ["Unacked", count(messages.messages_unacknowledged)],
    ["Queues", html`<a href="#/queues">${count(objects.queues)}</a>`],
    ["Consumers", count(objects.consumers)],
    ["Connections", html`<a href="#/connections">${count(objects.connections)}</a>`],
    ["Channels", html`<a href="#/channels">${count(objects.channels)}</a>`],
  ]);

function listeners(rows) {
  const several = new Set(rows.map((row) => row.node)).size > 1;
  const wanted = [
    column("Protocol", (row) => row.protocol),
    several && column("Node", (row) => html`<bdi>${row.node}</bdi>`),
    column("Address", (row) => row.ip_address),
    column("Port", (row) => row.port, "number"),
  ];
  return card(
    "Listeners",
    table(rows, wanted, { key: (row) => JSON.stringify([row.node, row.ip_address, row.port]) }),
  );
}

function churn(rates) {
  const rateColumn = (label, counter) =>
    column(label, (row) => rate(rates[`${row[counter]}_details`]?.rate), "number");
  const rows = [
    { name: "Connections", start: "connection_created", end: "connection_closed" },
    { name: "Channels", start: "channel_created", end: "channel_closed" },
    { name: "Queues", start: "queue_created", end: "queue_deleted" },
  ];
  return card(
    "Churn",
    table(rows, [column("Of", (row) => row.name), rateColumn("New", "start"), rateColumn("Gone", "end")]),
  );
}

export const overviewPage = {
  section: "",
  title: () => "Overview",
  load: () =>
    Promise.all([
      api.get("overview", samplesQuery(["lengths", "msg_rates"], { long: true })),
      may("monitoring") && api.get("nodes"),
    ]),
  view: ([overview, nodes], { findings }) =>
    html` ${heading("Overview", { about: [html`<bdi>${overview.cluster_name}</bdi>`, `${overview.product_name} ${overview.product_version}`] })}
    ${findingsFirst(findings)} ${totals(overview)} ${rateChart(overview, MESSAGE_RATES, { long: true })}
    ${lengthChart(overview.queue_totals, { long: true })}
    ${nodes ? card("Nodes", nodesTable(nodes)) : nothing}
    ${nodes ? columns(listeners(overview.listeners ?? []), churn(overview.churn_rates ?? {})) : nothing}`,
};
