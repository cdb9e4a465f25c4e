import * as api from "../api.js";
import { bytes, count, duration, percent } from "../format.js";
import { html, nothing } from "../lit.js";
import { findingsCard } from "../widgets/findings.js";
import { nodeLink } from "../widgets/links.js";
import { card, facts, gauge, heading, state, tags } from "../widgets/parts.js";
import { column, countColumn, table } from "../widgets/table.js";

function nodeState(node) {
  if (!node.running) return state("down");
  if (node.mem_alarm || node.disk_free_alarm)
    return state(node.mem_alarm ? "memory alarm" : "disk alarm", "critical");
  return node.partitions?.length ? state("partitioned", "critical") : state("running");
}

const whileRunning = (show) => (node) => (node.running ? show(node) : "");
const memory = whileRunning((node) =>
  gauge(
    `${bytes(node.mem_used)} of ${bytes(node.mem_limit)}`,
    node.mem_used / node.mem_limit,
    node.mem_alarm,
  ),
);
const disk = whileRunning((node) =>
  gauge(
    `${bytes(node.disk_free)} free, alarm at ${bytes(node.disk_free_limit)}`,
    node.disk_free_limit / node.disk_free,
    node.disk_free_alarm,
  ),
);
const descriptors = whileRunning((node) =>
  gauge(`${count(node.fd_used)} of ${count(node.fd_total)}`, node.fd_used / node.fd_total),
);

export const nodesTable = (nodes) =>
  table(nodes, [
    column("Name", (node) => html`${nodeLink(node.name)}<small class="on-phone">${nodeState(node)}</small>`),
    column("State", nodeState, "secondary"),
    column("Memory", memory),
    column("Disk", disk, "secondary"),
    column("File descriptors", descriptors, "optional"),
    countColumn("Uptime", "uptime", "secondary", duration),
  ]);

const processesTable = (node) =>
  table(node.processes ?? [], [
    column("Process", (process) => html`<bdi>${process.name}</bdi>`),
    column("Use of a core", (process) => gauge(percent(process.cpu), process.cpu)),
    countColumn("Memory", "memory", "", bytes),
    countColumn("Connections", "connections", "secondary"),
    countColumn("Queues", "queues", "secondary"),
    countColumn("Descriptors", "fd_used", "optional"),
    countColumn("Restarts", "restarts", "secondary"),
    column("PID", (process) => process.pid, "number optional"),
  ]);

export const nodesPage = {
  section: "nodes",
  title: () => "Nodes",
  load: () => api.get("nodes"),
  view: (nodes) =>
    html` ${heading("Nodes")}
      <section class="card">${nodesTable(nodes)}</section>
      ${nodes.length === 1 ? card("Processes", processesTable(nodes[0])) : nothing}`,
};

export const nodePage = {
  section: "nodes",
  title: ({ name }) => name,
  load: ({ name }) => api.get(api.path`nodes/${name}`),
  view: (node, { findings }) =>
    html` ${heading(node.name, { back: ["#/nodes", "Nodes"], about: [nodeState(node), node.running && `Up for ${duration(node.uptime)}`] })}
    ${findingsCard(findings, "node", node)}
    ${
      node.running
        ? [
            card(
              "Resources",
              facts([
                ["Memory", memory(node)],
                ["Disk", disk(node)],
                ["File descriptors", descriptors(node)],
              ]),
            ),
            card("Processes", processesTable(node)),
            card(
              "Details",
              facts([
                ["Cores", node.processors],
                ["Plugins", node.enabled_plugins && tags(node.enabled_plugins)],
                node.partitions?.length && ["Cut off from", tags(node.partitions)],
              ]),
            ),
          ]
        : nothing
    }`,
};
