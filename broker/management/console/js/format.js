// Numbers and times as a person reads them. A value that is missing shows as a dash.
export const MISSING = "–";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const tenths = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 2 });
const clockTime = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const fullTime = new Intl.DateTimeFormat(undefined, {
  dateStyle: "medium",
  timeStyle: "long",
  hourCycle: "h23",
});
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const TIME_UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

const ofNumber = (format) => (value) => (Number.isFinite(value) ? format(value) : MISSING);
const rounded = (value) => (Math.abs(value) < 100 ? tenths : whole).format(value);

export const count = ofNumber(whole.format);
export const compact = ofNumber(short.format);
export const rate = ofNumber((value) => `${rounded(value)}/s`);
export const percent = ofNumber((share) => `${whole.format(share * 100)}%`);
export const clock = ofNumber(clockTime.format);
export const moment = ofNumber((ms) =>
  Number.isNaN(new Date(ms).getTime()) ? String(ms) : fullTime.format(ms),
);

export const bytes = ofNumber((value) => {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), BYTE_UNITS.length - 1);
  return `${rounded(value / 1024 ** power)} ${BYTE_UNITS[power]}`;
});
export const byteRate = ofNumber((value) => `${bytes(value)}/s`);

export const duration = ofNumber((ms) => {
  if (ms < 1000) return `${rounded(Math.max(ms, 0))} ms`;
  const seconds = Math.floor(ms / 1000);
  const index = TIME_UNITS.findIndex(([, size]) => seconds >= size);
  const [[unit, size], [nextUnit, nextSize] = []] = TIME_UNITS.slice(index);
  const rest = nextUnit ? Math.floor((seconds % size) / nextSize) : 0;
  return `${Math.floor(seconds / size)} ${unit}${rest ? ` ${rest} ${nextUnit}` : ""}`;
});

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const quoted = (name) => `“${name}”`;
export const yesNo = (flag) => (flag ? "Yes" : "No");
export const plain = (value) => (typeof value === "string" && value !== "" ? value : JSON.stringify(value));
