import * as api from "../api.js";
import { duration } from "../format.js";
import { addQueue } from "../forms/queues.js";
import { html } from "../lit.js";
import { chosenVhost } from "../session.js";
import { stateWithFindings } from "../widgets/findings.js";
import { queueLink } from "../widgets/links.js";
import { loadPage, pagedTable } from "../widgets/paging.js";
import { button, heading, tags } from "../widgets/parts.js";
import { column, countColumn, rateColumn, vhostLine } from "../widgets/table.js";

const FIELDS = [
  "name,vhost,type,durable,auto_delete,exclusive,policy,state,consumers,members,online",
  "messages_ready,messages_unacknowledged,oldest_message_age",
  "message_stats.publish_details.rate,message_stats.deliver_get_details.rate",
].join();

export const queueFeatures = (queue) =>
  tags([
    queue.type !== "classic" && queue.type,
    queue.members &&
      queue.online &&
      queue.members.length > 1 &&
      `${queue.online.length} of ${queue.members.length} online`,
    !queue.durable && "transient",
    queue.auto_delete && "auto-delete",
    queue.exclusive && "exclusive",
    queue.policy && `policy ${queue.policy}`,
  ]);

export const waited = (seconds) => duration(seconds === null ? null : seconds * 1000);

const columns = (findings) => [
  column("Name", (queue) => html`${queueLink(queue.vhost, queue.name)}${vhostLine(queue)}`, "", "name"),
  column("Features", queueFeatures, "optional"),
  column("State", (queue) => stateWithFindings(findings, "queue", queue), "dot-on-phone", "state"),
  countColumn("Ready", "messages_ready"),
  countColumn("Unacked", "messages_unacknowledged"),
  countColumn("Consumers", "consumers", "secondary"),
  countColumn("Oldest", "oldest_message_age", "optional", waited),
  rateColumn("In", "publish", "secondary"),
  rateColumn("Out", "deliver_get", "secondary"),
];

export const queuesPage = {
  section: "queues",
  byVhost: true,
  title: () => "Queues",
  load: ({ query }) => loadPage(api.inVhost("queues", chosenVhost()), query, FIELDS),
  view: (found, { query, findings }) =>
    html` ${heading("Queues", { buttons: [button("Add queue", addQueue, "primary")] })}
    ${pagedTable(found, columns(findings), query, "queues")}`,
};
