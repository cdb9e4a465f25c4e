// Messages, each a line that opens to show its properties and body.
import { bytes, count, moment, plain } from "../format.js";
import { html } from "../lit.js";
import { exchangeLink, queueLink } from "./links.js";
import { code, facts, pairs, tags } from "./parts.js";

const PREVIEW_LENGTH = 200;

const bytesShown = ({ payload, payload_encoding: encoding }) =>
  encoding === "base64" ? atob(payload).length : new TextEncoder().encode(payload).length;

/** The latest entry of x-death. A publisher can put anything in that header. */
function lastDeath(message) {
  const death = message.properties?.headers?.["x-death"]?.[0];
  return typeof death?.queue === "string" && typeof death.reason === "string" ? death : undefined;
}

function details(message, vhost) {
  const { headers, ...properties } = { ...message.properties };
  const death = lastDeath(message);
  const cut = bytesShown(message) < message.payload_bytes;
  return html`<div class="columns">
    ${facts([
      ["Exchange", exchangeLink(vhost, message.exchange)],
      ["Routing key", code(message.routing_key)],
      message.enqueued_at && ["Enqueued", moment(message.enqueued_at)],
      death && ["Died in", html`${queueLink(vhost, death.queue)} (${death.reason})`],
      ["Properties", pairs(properties)],
      ["Headers", pairs(headers)],
    ])}
    <div class="payload">
      <h3>
        Body${message.payload_encoding === "base64" ? ", in base64" : ""}${cut ? `: the first ${bytes(bytesShown(message))} of ${bytes(message.payload_bytes)}` : ""}
      </h3>
      ${message.payload ? html`<pre tabindex="0">${message.payload}</pre>` : html`<p class="muted">Empty.</p>`}
    </div>
  </div>`;
}

const line = (message, position, vhost) =>
  html` <details class="message">
    <summary>
      <span class="position">${count(position + 1)}</span>
      <bdi>${plain(message.routing_key)}</bdi>
      <code class="muted"
        >${message.payload_encoding === "base64" ? "(binary)" : message.payload.slice(0, PREVIEW_LENGTH)}</code
      >
      <span>${tags([lastDeath(message)?.reason.slice(0, 20), message.redelivered && "redelivered"])}</span>
      <span class="number muted">${bytes(message.payload_bytes)}</span>
    </summary>
    ${details(message, vhost)}
  </details>`;

export const messageList = (messages, vhost) =>
  messages.map((message, index) => line(message, message.position ?? index, vhost));
