// Where a message would go. The question lives in the address, so that it can be passed on as a link.
import { changeQuery } from "../address.js";
import * as api from "../api.js";
import { plural, quoted } from "../format.js";
import { parseJson } from "../json.js";
import { html, nothing } from "../lit.js";
import { refresh } from "../refresh.js";
import { pairList, text, valuesOf } from "../widgets/fields.js";
import { exchangeLabel, queueLink } from "../widgets/links.js";
import { notify } from "../widgets/notice.js";
import { inPages } from "../widgets/paging.js";
import { card, note, problemBox } from "../widgets/parts.js";
import { column, table } from "../widgets/table.js";
import { exchangeTop } from "./exchanges.js";

function asked(event) {
  event.preventDefault();
  try {
    const { key, headers } = valuesOf(event.target);
    // An empty key is a question too, and its `headers` then mark it as asked.
    changeQuery({
      key,
      headers: key && !Object.keys(headers).length ? "" : JSON.stringify(headers),
      page: "",
    });
    refresh();
  } catch (error) {
    notify(error.message);
  }
}

function headersOf(query) {
  try {
    return { ...parseJson(query.headers ?? "{}") };
  } catch {
    throw new api.ApiError("The headers in the address are not valid JSON.");
  }
}

function answerCard({ problem, queues }, vhost, query) {
  if (problem) return problemBox(problem);
  const key = quoted(query.key ?? "");
  if (!queues.length)
    return card(
      `${key} would reach no queue`,
      note("The message would be dropped, or returned if it is mandatory."),
    );
  const draw = (names) =>
    table(names, [column("Queue", (name) => queueLink(vhost, name))], { key: (name) => name });
  return card(`${key} would reach ${plural(queues.length, "queue")}`, inPages(queues, query, "page", draw));
}

export const routePage = {
  section: "exchanges",
  title: ({ name }) => exchangeLabel(name),
  load({ vhost, name, query }) {
    const where = api.exchangePath(vhost, name);
    const question = { routing_key: query.key ?? "", headers: headersOf(query) };
    const answer =
      (query.key || query.headers) &&
      api.post(`${where}/route`, question).catch((error) => ({ problem: error.message }));
    return Promise.all([api.get(where), answer]);
  },
  view: ([exchange, answer], { query }) =>
    html` ${exchangeTop(exchange, "Test a route")}
      <section class="card">
        <form class="form" @submit=${asked}>
          ${text("key", "Routing key", { value: query.key, hint: "The broker says where such a message would go. Nothing is published." })}
          ${pairList("headers", "Headers", "header", { value: headersOf(query) })}
          <div class="actions"><button class="primary">Test</button></div>
        </form>
      </section>
      <div aria-live="polite">${answer ? answerCard(answer, exchange.vhost, query) : nothing}</div>`,
};
