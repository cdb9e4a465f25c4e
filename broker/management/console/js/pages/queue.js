import * as api from "../api.js";
import { bytes, count, duration, MISSING, yesNo } from "../format.js";
import { bind } from "../forms/bindings.js";
import { publishToQueue } from "../forms/publish.js";
import { deleteQueue, purgeQueue } from "../forms/queues.js";
import { html, nothing } from "../lit.js";
import { bindingsTable, FROM } from "../widgets/bindings.js";
import { lengthChart, rateChart, samplesQuery } from "../widgets/charts.js";
import { CONSUMER_CHANNEL, consumersCard } from "../widgets/consumers.js";
import { findingsCard, stateWithFindings } from "../widgets/findings.js";
import { addressOf, connectionLink, exchangeLink, nodeLink, policyLink } from "../widgets/links.js";
import {
  button,
  card,
  code,
  columns,
  facts,
  figures,
  heading,
  pairs,
  state,
  tabs,
} from "../widgets/parts.js";
import { column, table } from "../widgets/table.js";
import { queueFeatures, waited } from "./queues.js";

const UNITS = {
  "message-ttl": duration,
  expires: duration,
  "consumer-timeout": duration,
  "max-length-bytes": bytes,
};

export const queueTop = (queue, tab, findings) =>
  html` ${heading(queue.name, {
    back: ["#/queues", "Queues"],
    about: [
      html`Virtual host <bdi>${queue.vhost}</bdi>`,
      stateWithFindings(findings, "queue", queue),
      queueFeatures(queue),
    ],
    buttons: [
      button("Publish", () => publishToQueue(queue)),
      button("Purge", () => purgeQueue(queue), "danger"),
      button("Delete", () => deleteQueue(queue), "danger"),
    ],
  })}
  ${tabs(tab, [
    [addressOf.queue(queue), "Summary"],
    [`${addressOf.queue(queue)}/messages`, "Messages"],
  ])}`;

function settingValue(vhost, { name, value }) {
  if (name === "dead-letter-exchange") return exchangeLink(vhost, value);
  return html`${code(value)}${name in UNITS ? html` <span class="muted">(${UNITS[name](value)})</span>` : nothing}`;
}

function settingSource(vhost, { source, policy }) {
  if (!policy) return source;
  return html`${source} ${source === "policy" ? policyLink(vhost, policy) : html`<bdi>${policy}</bdi>`}`;
}

const settings = ({ vhost, effective_settings: rows = [] }) =>
  table(
    rows,
    [
      column("Setting", (row) => row.name),
      column(
        "Value",
        (row) =>
          html`${settingValue(vhost, row)}<small class="on-phone">${settingSource(vhost, row)}</small>`,
      ),
      column("Source", (row) => settingSource(vhost, row), "secondary"),
    ],
    { empty: "No argument or policy changes how this queue behaves." },
  );

function memberState({ online, in_sync: inSync }, name) {
  if (!online) return nothing;
  if (!online.includes(name)) return state("offline", "critical");
  return inSync?.includes(name) === false ? state("behind", "warning") : state("online", "good");
}

const member = (queue, name) => html`<div>${nodeLink(name)} ${memberState(queue, name)}</div>`;

const details = (queue) =>
  facts([
    ["Type", queue.type],
    ["Durable", yesNo(queue.durable)],
    ["Auto-delete", yesNo(queue.auto_delete)],
    queue.owner_pid_details?.name && ["Exclusive to", connectionLink(queue.owner_pid_details.name)],
    "leader" in queue
      ? ["Leader", queue.leader ? nodeLink(queue.leader) : state("none", "critical")]
      : ["Node", queue.node && nodeLink(queue.node)],
    queue.members && ["Members", queue.members.map((name) => member(queue, name))],
    queue.members?.length > 1 && ["Failures it can survive", count(queue.failures_survivable)],
    ["Policy", queue.policy ? policyLink(queue.vhost, queue.policy) : MISSING],
    queue.operator_policy && ["Operator policy", queue.operator_policy],
    ["Arguments", pairs(queue.arguments)],
  ]);

export const queuePage = {
  section: "queues",
  title: ({ name }) => name,
  load({ vhost, name }) {
    const where = api.queuePath(vhost, name);
    return Promise.all([
      api.get(where, samplesQuery(["lengths", "msg_rates"])),
      api.get(`${where}/bindings`),
    ]);
  },
  view: ([queue, bindings], { findings, query }) =>
    html` ${queueTop(queue, "Summary", findings)} ${findingsCard(findings, "queue", queue)}
    ${figures([
      ["Ready", count(queue.messages_ready)],
      ["Unacked", count(queue.messages_unacknowledged)],
      ["Consumers", count(queue.consumers)],
      ["Oldest message", waited(queue.oldest_message_age)],
      ["Size of bodies", bytes(queue.message_bytes)],
      ["Memory", bytes(queue.memory)],
    ])}
    ${rateChart(queue)} ${lengthChart(queue)}
    ${consumersCard(queue.consumer_details, CONSUMER_CHANNEL, query)}
    ${card(
      "Bindings",
      bindingsTable(bindings, FROM, query),
      button(
        "Add binding",
        () => bind({ vhost: queue.vhost, destination: queue.name, destination_type: "queue" }),
        "quiet",
      ),
    )}
    ${columns(card("Effective settings", settings(queue)), card("Details", details(queue)))}`,
};
