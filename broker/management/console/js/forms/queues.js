import { go } from "../address.js";
import * as api from "../api.js";
import { count, plural, quoted } from "../format.js";
import { html, nothing } from "../lit.js";
import { ask, confirm } from "../widgets/dialog.js";
import { checkbox, number, pairList, select, sideBySide, text, vhostField } from "../widgets/fields.js";
import { addressOf } from "../widgets/links.js";
import { messageList } from "../widgets/messages.js";
import { QUEUE_ARGUMENTS } from "./known-keys.js";

const TYPES = [
  ["", "The virtual host’s default"],
  ["classic", "Classic"],
  ["quorum", "Quorum"],
];
const pathOf = (queue) => api.queuePath(queue.vhost, queue.name);

export const addQueue = () =>
  ask({
    title: "Add a queue",
    verb: "Add queue",
    fields: [
      text("name", "Name", { required: true }),
      sideBySide(vhostField(), select("type", "Type", TYPES)),
      checkbox("durable", "Durable", { value: true, hint: "It survives a restart of the broker." }),
      checkbox("auto_delete", "Auto-delete", { hint: "It is deleted when its last consumer leaves." }),
      pairList("arguments", "Arguments", "argument", { known: QUEUE_ARGUMENTS }),
    ],
    async submit({ vhost, name, type, ...queue }) {
      if (type) queue.arguments["x-queue-type"] = type;
      await api.create(pathOf({ vhost, name }), queue, `Queue ${quoted(name)}`);
      go(addressOf.queue({ vhost, name }));
      return `Added queue ${quoted(name)}.`;
    },
  });

export const purgeQueue = (queue) =>
  confirm({
    title: `Purge queue ${quoted(queue.name)}?`,
    explanation: `Every ready message is discarded for good; it had ${count(queue.messages_ready)} at the last count. Those that consumers hold stay.`,
    verb: "Purge",
    async submit() {
      await api.remove(`${pathOf(queue)}/contents`);
      return `Purged queue ${quoted(queue.name)}.`;
    },
  });

export const deleteQueue = (queue) =>
  confirm({
    title: `Delete queue ${quoted(queue.name)}?`,
    explanation: `Its messages and bindings go with it, for good. At the last count it had ${plural(queue.messages, "message")} and ${plural(queue.consumers, "consumer")}.`,
    verb: "Delete",
    async submit() {
      await api.remove(pathOf(queue));
      go("#/queues");
      return `Deleted queue ${quoted(queue.name)}.`;
    },
  });

export const takeMessages = (queue) =>
  confirm({
    title: `Take messages from ${quoted(queue.name)}`,
    explanation: "They are removed from the front of the queue for good, and shown to you once.",
    verb: "Take",
    fields: [number("howMany", "How many", { value: 1, min: 1, required: true })],
    async submit({ howMany }) {
      const taken = await api.post(`${pathOf(queue)}/get`, {
        count: Number(howMany),
        ackmode: "ack_requeue_false",
        encoding: "auto",
      });
      return html`<p>Took ${plural(taken.length, "message")}.</p>
        ${taken.length ? html`<div class="card">${messageList(taken, queue.vhost)}</div>` : nothing}`;
    },
  });

const replayReport = ({ replayed, skipped, destinations, reasons }) =>
  html` <div>
      <p><strong>Replayed ${plural(replayed, "message")}.</strong></p>
      <ul>
        ${destinations.map((one) => html`<li>${count(one.count)} to <bdi>${quoted(one.queue)}</bdi></li>`)}
      </ul>
    </div>
    ${
      skipped
        ? html`<div>
            <p><strong>Left ${plural(skipped, "message")} in the queue.</strong></p>
            <ul>
              ${reasons.map((one) => html`<li>${count(one.count)}: ${one.reason}</li>`)}
            </ul>
          </div>`
        : nothing
    }`;

export const replayDeadLetters = (queue) =>
  ask({
    title: `Replay dead letters from ${quoted(queue.name)}`,
    explanation:
      "Each goes back to the queue in which it last died, and leaves this one only once it is safely there. One that cannot go stays here.",
    verb: "Replay",
    fields: [
      number("howMany", "How many", { min: 1, hint: "From the front of the queue. Leave it empty for all." }),
    ],
    submit: async ({ howMany }) =>
      replayReport(await api.post(`${pathOf(queue)}/replay`, howMany ? { count: Number(howMany) } : {})),
  });
