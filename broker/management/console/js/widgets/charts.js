// Charts of the samples that the API gives with a counter.
import { byteRate, bytes, compact, count, rate } from "../format.js";
import { html } from "../lit.js";
import { preference } from "../preferences.js";
import { card } from "./parts.js";
import { preferenceSelect } from "./preference-select.js";
import "./time-chart.js";

// The broker keeps an hour of samples for the overview and vhosts, and ten minutes for the rest.
const SHORT_HISTORY_S = 600;
const SPANS = [
  ["60", "Last minute"],
  ["600", "Last 10 minutes"],
  ["3600", "Last hour"],
];
const WHOLE_STEPS = Array.from({ length: 13 }, (_, power) =>
  [1, 2, 5].map((step) => step * 10 ** power),
).flat();
const BYTE_STEPS = Array.from({ length: 41 }, (_, power) => 2 ** power);

// Counter, label, and whether it is drawn even while it is zero. The place in the list sets the colour.
export const MESSAGE_RATES = [
  ["publish", "Published", true],
  ["deliver_get", "Delivered", true],
  ["ack", "Acknowledged", true],
  ["redeliver", "Redelivered"],
  ["drop_unroutable", "Dropped as unroutable"],
  ["return_unroutable", "Returned"],
];
export const EXCHANGE_RATES = [
  ["publish_in", "In", true],
  ["publish_out", "Out", true],
];
const LENGTHS = [
  ["messages_ready", "Ready", true],
  ["messages_unacknowledged", "Unacknowledged", true],
];
const DATA_RATES = [
  ["recv_oct", "From client", true],
  ["send_oct", "To client", true],
];

const spanS = (long) => Math.min(Number(preference("chartS")), long ? Infinity : SHORT_HISTORY_S);

/** The query that asks for samples. A kind is "lengths", "msg_rates" or "data_rates". */
export function samplesQuery(kinds, { long = false } = {}) {
  const age = spanS(long);
  const step = age > SHORT_HISTORY_S ? 15 : 5;
  return Object.fromEntries(
    kinds.flatMap((kind) => [
      [`${kind}_age`, age],
      [`${kind}_incr`, step],
    ]),
  );
}

function linesOf(object, wanted, measure) {
  const lines = wanted.map(([counter, label, always], colour) => {
    const details = object?.[`${counter}_details`];
    const samples = (details?.samples ?? []).filter((one) => one[measure] !== null).toReversed();
    const now = measure === "rate" ? details?.rate : object?.[counter];
    const [times, values] = [samples.map((one) => one.timestamp / 1000), samples.map((one) => one[measure])];
    // Acks run on top of deliveries when all is well, and would hide them.
    return { label, colour, always, now, times, values, dashed: counter === "ack" };
  });
  return lines.filter((line) => line.always || line.now || line.values.some(Boolean));
}

function chartCard(title, chart, { long = false, spans = true }) {
  const choices = SPANS.filter(([span]) => long || span <= SHORT_HISTORY_S);
  const control = spans && preferenceSelect("chartS", "Time shown", choices, undefined, String(spanS(long)));
  return card(title, html`<time-chart .chart=${{ ...chart, spanS: spanS(long) }}></time-chart>`, control);
}

export const rateChart = (object, counters = MESSAGE_RATES, settings = {}) =>
  chartCard(
    "Message rates",
    { lines: linesOf(object.message_stats, counters, "rate"), format: rate, axisFormat: compact },
    settings,
  );

export const lengthChart = (object, settings = {}) =>
  chartCard(
    "Queued messages",
    { lines: linesOf(object, LENGTHS, "sample"), format: count, axisFormat: compact, steps: WHOLE_STEPS },
    { spans: false, ...settings },
  );

export const dataChart = (object) =>
  chartCard(
    "Data rates",
    { lines: linesOf(object, DATA_RATES, "rate"), format: byteRate, axisFormat: bytes, steps: BYTE_STEPS },
    {},
  );
