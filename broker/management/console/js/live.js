// Loads the page that the address names, and keeps it fresh while the tab can be seen.
import { currentAddress } from "./address.js";
import * as api from "./api.js";
import { clock } from "./format.js";
import { closeMenu, frame } from "./frame.js";
import { html, keyed, nothing, render } from "./lit.js";
import { preference } from "./preferences.js";
import { REFRESH } from "./refresh.js";
import { findPage } from "./routes.js";
import { loadVhosts } from "./session.js";
import { problemBox } from "./widgets/parts.js";

let listening; // Aborted on logout.
let timer;
let latestLoad = 0;
let shown; // { path, section, byVhost, title, content, findings, loadedAt, problem }

function draw() {
  const focused = document.activeElement;
  const main = html`${problemBox(shown.problem)}${keyed(shown.path, shown.content)}`;
  render(frame(shown, main), document.getElementById("app"));
  // A row loses the focus when a new order moves it.
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  const alerts = shown.findings.length ? `(${shown.findings.length}) ` : "";
  document.title = `${alerts}${shown.title} · Leveret`;
}

function failed(error, place) {
  if (!(error instanceof api.ApiError)) reportError(error);
  if (shown.path === place.path && shown.loadedAt && (error.status === 0 || error.status >= 500)) {
    return { ...shown, problem: `${error.message} What you see is from ${clock(shown.loadedAt)}.` };
  }
  const content = html`<h1><bdi>${place.title}</bdi></h1>
    ${problemBox(error.message)}`;
  return { ...place, content, findings: shown.findings };
}

async function load({ byTimer = false } = {}) {
  clearTimeout(timer);
  const thisLoad = ++latestLoad;
  const { path, query } = currentAddress();
  const { page, names } = findPage(path);
  const place = { path, section: page.section, byVhost: page.byVhost, title: page.title(names) };
  const arriving = shown.path !== path;
  if (arriving) document.querySelector("main").ariaBusy = "true";

  let next;
  try {
    if (arriving && page.byVhost) await loadVhosts();
    const keep = byTimer && page.still && !arriving && shown.loadedAt;
    const context = { ...names, query };
    const [findings, data] = await Promise.all([api.get("findings"), keep || page.load(context)]);
    const content = keep ? shown.content : page.view(data, { ...context, findings });
    next = { ...place, content, findings, loadedAt: Date.now() };
  } catch (error) {
    next = failed(error, place);
  }
  if (thisLoad !== latestLoad) return;

  const first = shown.path === undefined;
  shown = next;
  draw();
  document.querySelector("main").ariaBusy = null;
  if (arriving && !first) arrive();
  const seconds = Number(preference("refreshS"));
  if (seconds) timer = setTimeout(refreshIfSeen, seconds * 1000);
}

function arrive() {
  scrollTo(0, 0);
  if (!document.activeElement.closest("[role=search], dialog")) {
    document.querySelector("main").focus({ preventScroll: true });
  }
}

function refreshIfSeen() {
  if (!document.hidden && Number(preference("refreshS"))) load({ byTimer: true });
}

function focusSearch(event) {
  if (event.key !== "/" || event.ctrlKey || event.metaKey) return;
  if (event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  document.querySelector("[role=search] input").focus();
}

export function startLive() {
  listening?.abort();
  listening = new AbortController();
  const options = { signal: listening.signal };
  addEventListener("hashchange", closeMenu, options);
  addEventListener("hashchange", () => load(), options);
  addEventListener(REFRESH, () => load(), options);
  addEventListener("keydown", focusSearch, options);
  document.addEventListener("visibilitychange", refreshIfSeen, options);
  shown = { title: "Loading", content: nothing, findings: [] };
  draw();
  load();
}

export function stopLive() {
  listening.abort();
  clearTimeout(timer);
  latestLoad++;
}
