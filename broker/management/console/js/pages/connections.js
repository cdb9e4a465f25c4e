import * as api from "../api.js";
import { byteRate, bytes, count, duration, moment, plain } from "../format.js";
import { closeConnection } from "../forms/connections.js";
import { html, nothing } from "../lit.js";
import { chosenVhost } from "../session.js";
import { dataChart, samplesQuery } from "../widgets/charts.js";
import { findingsCard, stateWithFindings } from "../widgets/findings.js";
import { connectionLink, nodeLink, userLink } from "../widgets/links.js";
import { inPages, loadPage, pagedTable } from "../widgets/paging.js";
import { button, card, code, columns, facts, heading, note, tags } from "../widgets/parts.js";
import { column, countColumn, table, vhostLine } from "../widgets/table.js";
import { channelColumns } from "./channels.js";

const FIELDS = [
  "name,vhost,user,state,ssl,channels,connected_at,client_properties.connection_name",
  "recv_oct_details.rate,send_oct_details.rate",
].join();

function givenName(connection) {
  const name = connection.client_properties?.connection_name;
  return name ? plain(name) : undefined;
}

function nameCell(connection) {
  const given = givenName(connection);
  return html`${connectionLink(connection.name, connection.name.split(" -> ")[0])}
  ${tags([connection.ssl && "TLS"])} ${given ? html`<small><bdi>${given}</bdi></small>` : nothing}`;
}

const dataColumn = (label, field) =>
  column(
    label,
    (row) => byteRate(row[`${field}_details`]?.rate),
    "number secondary",
    `${field}_details.rate`,
  );

const listColumns = (findings) => [
  column("Client", nameCell, "", "name"),
  column("User", (connection) => html`<bdi>${connection.user}</bdi>${vhostLine(connection)}`, "", "user"),
  column(
    "State",
    (connection) => stateWithFindings(findings, "connection", connection),
    "dot-on-phone",
    "state",
  ),
  countColumn("Channels", "channels"),
  dataColumn("From client", "recv_oct"),
  dataColumn("To client", "send_oct"),
  countColumn("Open for", "connected_at", "optional", (since) =>
    duration(Math.max(Date.now() - since, 1000)),
  ),
];

export const connectionsPage = {
  section: "connections",
  byVhost: true,
  title: () => "Connections",
  load: ({ query }) =>
    loadPage(chosenVhost() ? api.path`vhosts/${chosenVhost()}/connections` : "connections", query, FIELDS),
  view: (found, { query, findings }) =>
    html`${heading("Connections")} ${pagedTable(found, listColumns(findings), query, "connections")}`,
};

const details = (connection) =>
  facts([
    ["User", userLink(connection.user)],
    ["Node", nodeLink(connection.node)],
    ["Connected", moment(connection.connected_at)],
    ["Protocol", connection.protocol],
    ["Authentication", connection.auth_mechanism],
    ["TLS", connection.ssl ? `${connection.ssl_protocol}, ${connection.ssl_cipher}` : "No"],
    connection.peer_cert_subject && ["Certificate", connection.peer_cert_subject],
    connection.peer_cert_issuer && ["Issued by", connection.peer_cert_issuer],
    ["Heartbeat", connection.timeout ? duration(connection.timeout * 1000) : "Off"],
    ["Largest frame", bytes(connection.frame_max)],
    ["Channel limit", count(connection.channel_max)],
    ["In and out", `${bytes(connection.recv_oct)} and ${bytes(connection.send_oct)}`],
  ]);

function clientProperties(properties) {
  const show = (name, value) =>
    name === "capabilities" && value instanceof Object
      ? tags(Object.keys(value).filter((key) => value[key]))
      : code(value);
  const entries = Object.entries(properties ?? {}).map(([name, value]) => [name, show(name, value)]);
  return entries.length ? facts(entries) : note("The client sent none.");
}

export const connectionPage = {
  section: "connections",
  title: ({ name }) => name,
  load({ name }) {
    const where = api.path`connections/${name}`;
    return Promise.all([api.get(where, samplesQuery(["data_rates"])), api.get(`${where}/channels`)]);
  },
  view: ([connection, channels], { findings, query }) =>
    html` ${heading(givenName(connection) ?? connection.name, {
      back: ["#/connections", "Connections"],
      about: [
        givenName(connection) && connection.name,
        html`Virtual host <bdi>${connection.vhost}</bdi>`,
        stateWithFindings(findings, "connection", connection),
      ],
      buttons: [button("Close connection", () => closeConnection(connection), "danger")],
    })}
    ${findingsCard(findings, "connection", connection)} ${dataChart(connection)}
    ${card(
      "Channels",
      inPages(channels, query, "channels", (rows) =>
        table(rows, channelColumns(findings), { empty: "No channels." }),
      ),
    )}
    ${columns(card("Details", details(connection)), card("Client properties", clientProperties(connection.client_properties)))}`,
};
