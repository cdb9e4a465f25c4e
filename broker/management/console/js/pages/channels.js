import * as api from "../api.js";
import { count, rate } from "../format.js";
import { html } from "../lit.js";
import { chosenVhost } from "../session.js";
import { rateChart, samplesQuery } from "../widgets/charts.js";
import { CONSUMER_QUEUE, consumersCard } from "../widgets/consumers.js";
import { findingsCard, stateWithFindings } from "../widgets/findings.js";
import { channelLink, connectionLink, nodeLink, userLink } from "../widgets/links.js";
import { loadPage, pagedTable } from "../widgets/paging.js";
import { card, facts, figures, heading, tags } from "../widgets/parts.js";
import { column, countColumn, rateColumn, rateOf, vhostLine } from "../widgets/table.js";

const FIELDS = [
  "name,vhost,user,state,confirm,transactional,prefetch_count,consumer_count",
  "messages_unacknowledged,messages_unconfirmed",
  "message_stats.publish_details.rate,message_stats.deliver_get_details.rate",
].join();

const mode = (channel) => tags([channel.confirm && "confirms", channel.transactional && "transactions"]);
const prefetch = (limit) => (limit ? count(limit) : "no limit");

export const channelColumns = (findings) => [
  column("Channel", (channel) => html`${channelLink(channel.name)}${vhostLine(channel)}`, "", "name"),
  column("User", (channel) => html`<bdi>${channel.user}</bdi>`, "optional", "user"),
  column("Mode", mode, "optional"),
  column("State", (channel) => stateWithFindings(findings, "channel", channel), "dot-on-phone", "state"),
  countColumn("Consumers", "consumer_count", "secondary"),
  countColumn("Unacked", "messages_unacknowledged"),
  countColumn("Unconfirmed", "messages_unconfirmed", "optional"),
  rateColumn("Published", "publish", "secondary"),
  rateColumn("Delivered", "deliver_get", "secondary"),
];

export const channelsPage = {
  section: "channels",
  byVhost: true,
  title: () => "Channels",
  load: ({ query }) =>
    loadPage(chosenVhost() ? api.path`vhosts/${chosenVhost()}/channels` : "channels", query, FIELDS),
  view: (found, { query, findings }) =>
    html`${heading("Channels")} ${pagedTable(found, channelColumns(findings), query, "channels")}`,
};

export const channelPage = {
  section: "channels",
  title: ({ name }) => name,
  load: ({ name }) => api.get(api.path`channels/${name}`, samplesQuery(["msg_rates"])),
  view: (channel, { findings, query }) =>
    html` ${heading(channel.name, {
      back: ["#/channels", "Channels"],
      about: [
        html`Virtual host <bdi>${channel.vhost}</bdi>`,
        stateWithFindings(findings, "channel", channel),
        mode(channel),
      ],
    })}
    ${findingsCard(findings, "channel", channel)}
    ${figures([
      ["Consumers", count(channel.consumer_count)],
      ["Unacked", count(channel.messages_unacknowledged)],
      ["Prefetch", prefetch(channel.prefetch_count)],
      ["Unconfirmed", count(channel.messages_unconfirmed)],
      ["Confirmed", rate(rateOf(channel, "confirm"))],
    ])}
    ${rateChart(channel)} ${consumersCard(channel.consumer_details, CONSUMER_QUEUE, query)}
    ${card(
      "Details",
      facts([
        ["Connection", connectionLink(channel.connection_details.name)],
        ["User", userLink(channel.user)],
        ["Node", nodeLink(channel.node)],
        ["Global prefetch", prefetch(channel.global_prefetch_count)],
        channel.transactional && ["Uncommitted messages", count(channel.messages_uncommitted)],
        channel.transactional && ["Uncommitted acks", count(channel.acks_uncommitted)],
      ]),
    )}`,
};
