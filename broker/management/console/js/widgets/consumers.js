import { count } from "../format.js";
import { html } from "../lit.js";
import { channelLink, queueLink } from "./links.js";
import { inPages } from "./paging.js";
import { card, pairs, tag, tags } from "./parts.js";
import { column, table } from "./table.js";

function unacknowledged({ messages_unacknowledged: held, prefetch_count: prefetch }) {
  return html`${prefetch && held >= prefetch ? tag("full") : ""} ${count(held)}`;
}

const features = (consumer) =>
  tags([
    consumer.ack_required ? "manual ack" : "auto ack",
    consumer.exclusive && "exclusive",
    consumer.activity_status !== "up" && consumer.activity_status?.replaceAll("_", " "),
  ]);

export const CONSUMER_CHANNEL = column("Channel", (consumer) =>
  consumer.channel_details.name
    ? channelLink(consumer.channel_details.name)
    : html`<span class="muted">Another user’s</span>`,
);
export const CONSUMER_QUEUE = column("Queue", ({ queue }) => queueLink(queue.vhost, queue.name));

export function consumersCard(consumers, firstColumn, query) {
  const columns = [
    firstColumn,
    column("Tag", (consumer) => html`<bdi>${consumer.consumer_tag}</bdi>`, "secondary"),
    column("Features", features, "secondary"),
    column("Arguments", (consumer) => pairs(consumer.arguments), "optional"),
    column("Unacked", unacknowledged, "number"),
    column(
      "Prefetch",
      (consumer) => (consumer.prefetch_count ? count(consumer.prefetch_count) : "no limit"),
      "number",
    ),
  ];
  const key = (consumer) => JSON.stringify([consumer.channel_pid, consumer.consumer_tag]);
  return card(
    "Consumers",
    inPages(consumers ?? [], query, "consumers", (rows) =>
      table(rows, columns, { key, empty: "No consumers." }),
    ),
  );
}
