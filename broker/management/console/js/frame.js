// What surrounds every page: navigation, search, the vhost and the person's choices.
import { changeQuery, currentAddress, go, queryString } from "./address.js";
import * as api from "./api.js";
import { clock, count } from "./format.js";
import { html, nothing } from "./lit.js";
import { preference } from "./preferences.js";
import { may, session } from "./session.js";
import { notify } from "./widgets/notice.js";
import { tag } from "./widgets/parts.js";
import { preferenceSelect } from "./widgets/preference-select.js";

// Path, label, and the user tag that it needs.
const MENU = [
  [
    ["", "Overview"],
    ["findings", "Findings"],
    ["nodes", "Nodes", "monitoring"],
  ],
  [
    ["queues", "Queues"],
    ["exchanges", "Exchanges"],
    ["connections", "Connections"],
    ["channels", "Channels"],
  ],
  [
    ["policies", "Policies"],
    ["vhosts", "Virtual hosts", "administrator"],
    ["users", "Users", "administrator"],
    ["permissions", "Permissions", "administrator"],
    ["limits", "Limits", "administrator"],
    ["definitions", "Definitions", "administrator"],
  ],
];
const THEMES = [
  ["system", "System"],
  ["light", "Light"],
  ["dark", "Dark"],
];
const REFRESH_CHOICES = [
  ["2", "2 s"],
  ["5", "5 s"],
  ["30", "30 s"],
  ["0", "Paused"],
];

export function applyTheme() {
  document.documentElement.dataset.theme = preference("theme");
}

function openMenu(open) {
  document.getElementById("menu").classList.toggle("open", open);
  document.querySelector("[aria-controls=menu]").ariaExpanded = String(open);
}

export const closeMenu = () => openMenu(false);

async function logOut() {
  try {
    await api.remove("login");
    dispatchEvent(new Event(api.SESSION_ENDED));
  } catch (error) {
    notify(error.message);
  }
}

function search(event) {
  event.preventDefault();
  go(`#/search${queryString({ q: event.target.elements.q.value.trim() })}`);
}

function chooseVhost() {
  if (currentAddress().query.page) changeQuery({ page: "" });
}

const menuItem = ([path, label, needs], { section, findings }) =>
  needs && !may(needs)
    ? nothing
    : html`<li>
        <a href="#/${path}" aria-current=${section === path ? "page" : nothing} @click=${closeMenu}>
          ${label}${path === "findings" && findings.length ? tag(count(findings.length), findings[0].severity) : nothing}
        </a>
      </li>`;

function freshness({ loadedAt }) {
  if (!loadedAt) return nothing;
  return `${Number(preference("refreshS")) ? "Updated" : "Paused at"} ${clock(loadedAt)}`;
}

const vhostChoices = () => [["", "All virtual hosts"], ...session.vhosts.map((name) => [name, name])];

export const frame = (shown, main) =>
  html` <div class="frame">
    <button class="skip" @click=${() => document.querySelector("main").focus()}>Skip to content</button>
    <header class="masthead">
      <a class="brand" href="#/"><img src="icon.svg" alt="" width="26" height="26" />Leveret</a>
      <button
        aria-controls="menu"
        aria-expanded="false"
        @click=${(event) => openMenu(event.target.ariaExpanded !== "true")}
      >
        Menu
      </button>
    </header>
    <div class="menu" id="menu">
      <nav aria-label="Sections">
        ${MENU.map(
          (group) =>
            html`<ul>
              ${group.map((item) => menuItem(item, shown))}
            </ul>`,
        )}
      </nav>
      <footer>
        <div>Refresh ${preferenceSelect("refreshS", "Refresh", REFRESH_CHOICES)}</div>
        <div>Theme ${preferenceSelect("theme", "Theme", THEMES, applyTheme)}</div>
        <div><bdi>${session.user.name}</bdi><button @click=${logOut}>Log out</button></div>
      </footer>
    </div>
    <div class="bar" role="region" aria-label="Toolbar">
      <form role="search" @submit=${search}>
        <input
          type="search"
          name="q"
          aria-label="Search"
          aria-keyshortcuts="/"
          placeholder="Search"
          autocomplete="off"
        />
      </form>
      ${shown.byVhost && session.vhosts.length > 1 ? preferenceSelect("vhost", "Show virtual host", vhostChoices(), chooseVhost) : nothing}
      <span class="freshness">${freshness(shown)}</span>
    </div>
    <main tabindex="-1">${main}</main>
  </div>`;
