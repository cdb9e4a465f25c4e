// A queue's messages. The page holds still, so that what is being read stays where it is.
import { changeQuery } from "../address.js";
import * as api from "../api.js";
import { count } from "../format.js";
import { replayDeadLetters, takeMessages } from "../forms/queues.js";
import { html, keyed, nothing } from "../lit.js";
import { refresh } from "../refresh.js";
import { messageList } from "../widgets/messages.js";
import { step } from "../widgets/paging.js";
import { actions, button, card, note, problemBox } from "../widgets/parts.js";
import { queueTop } from "./queue.js";

const PAGE_SIZE = 20;
const BODY_BYTES_SHOWN = 50_000;

async function browse(where, offset) {
  const found = await api.get(`${where}/messages`, { offset, count: PAGE_SIZE, truncate: BODY_BYTES_SHOWN });
  // The queue has drained past this place.
  return offset && offset >= found.message_count ? browse(where, 0) : found;
}

function list({ items, offset, message_count: total }, vhost) {
  if (!items.length) return note("No message is ready. Those that consumers hold cannot be browsed.");
  const moveTo = (place) => () => changeQuery({ offset: Math.max(place, 0) || "" });
  const end = offset + items.length;
  return html` ${note("Browsing takes nothing from the queue, and marks nothing as redelivered.")}
    ${keyed(offset, messageList(items, vhost))}
    <div class="pager">
      <span>${count(offset + 1)}–${count(end)} of ${count(total)}</span>
      ${actions([step("Previous", offset > 0, moveTo(offset - PAGE_SIZE)), step("Next", end < total, moveTo(end))])}
    </div>`;
}

const controls = (queue) =>
  actions([
    button("Reload", refresh, "quiet"),
    button("Take", () => takeMessages(queue), "quiet"),
    button("Replay dead letters", () => replayDeadLetters(queue), "quiet"),
  ]);

export const messagesPage = {
  section: "queues",
  still: true,
  title: ({ name }) => name,
  load({ vhost, name, query }) {
    const where = api.queuePath(vhost, name);
    const offset = Math.max(Number.parseInt(query.offset, 10) || 0, 0);
    return Promise.all([
      api.get(where),
      browse(where, offset).catch((error) => ({ problem: error.message })),
    ]);
  },
  view: ([queue, found], { findings }) =>
    html` ${queueTop(queue, "Messages", findings)} ${problemBox(found.problem)}
    ${found.problem ? nothing : card("Ready messages", list(found, queue.vhost), controls(queue))}`,
};
