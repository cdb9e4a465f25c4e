// Long lists, a page at a time. Filter, order and page number live in the address.
import { changeQuery } from "../address.js";
import * as api from "../api.js";
import { count } from "../format.js";
import { Directive, directive, html, noChange, nothing } from "../lit.js";
import { preference } from "../preferences.js";
import { problemBox } from "./parts.js";
import { preferenceSelect } from "./preference-select.js";
import { table } from "./table.js";

const TYPING_PAUSE_MS = 200;
const INNER_PAGE_SIZE = 20;
const PAGE_SIZES = ["25", "50", "100", "500"].map((size) => [size, `${size} a page`]);
let typingTimer;

const pageNumber = (text) => Math.max(Number.parseInt(text, 10) || 1, 1);

/** The broker filters, sorts and cuts the list, and sends only `fields`. */
export async function loadPage(where, query, fields) {
  const ask = (page) =>
    api.get(where, {
      page,
      page_size: preference("pageSize"),
      name: query.name,
      use_regex: query.regex,
      sort: query.sort ?? "name",
      sort_reverse: query.reverse,
      columns: fields,
    });
  const page = pageNumber(query.page);
  try {
    const found = await ask(page).catch((error) => {
      if (page === 1 || error.status !== 400) throw error;
      return ask(1);
    });
    // The list has shrunk since the page was chosen.
    return page > found.page_count && found.page_count ? await ask(found.page_count) : found;
  } catch (error) {
    // A half-typed pattern must not take away the field in which it is typed.
    if (error.status === 400) return { items: [], problem: error.message };
    throw error;
  }
}

const unlessTyping = directive(
  class extends Directive {
    update({ element }, [value]) {
      if (element !== document.activeElement) element.value = value;
      return noChange;
    }
  },
);

function typed({ target }) {
  const name = target.value;
  clearTimeout(typingTimer);
  typingTimer = setTimeout(() => target.isConnected && changeQuery({ name, page: "" }), TYPING_PAUSE_MS);
}

// aria-disabled, because a button that becomes disabled drops the keyboard's focus.
export const step = (label, possible, act) =>
  html`<button aria-disabled=${!possible} @click=${() => possible && act()}>${label}</button>`;

function pager({ page, size, total }, parameter, control = nothing) {
  const turnTo = (number) => () => changeQuery({ [parameter]: number });
  return html`<div class="pager">
    <span>${count((page - 1) * size + 1)}–${count(Math.min(page * size, total))} of ${count(total)}</span>
    <div class="actions">
      ${control} ${step("Previous", page > 1, turnTo(page - 1))}
      ${step("Next", page * size < total, turnTo(page + 1))}
    </div>
  </div>`;
}

export function pagedTable(found, columns, query, noun) {
  const order = {
    sort: query.sort ?? "name",
    reverse: query.reverse === "true",
    change: (sort, reverse) => changeQuery({ sort, reverse: reverse || "", page: "" }),
  };
  const empty = query.name ? `No ${noun} match the filter.` : `There are no ${noun}.`;
  const position = { page: found.page, size: found.page_size, total: found.filtered_count };
  const sizes = preferenceSelect("pageSize", "Rows on a page", PAGE_SIZES, () => changeQuery({ page: "" }));
  const toggleRegex = (event) => changeQuery({ regex: event.target.checked || "", page: "" });
  return html`<section class="card">
    <header>
      <div class="filter">
        <input
          type="search"
          aria-label="Filter by name"
          placeholder="Filter by name"
          autocapitalize="off"
          spellcheck="false"
          .value=${unlessTyping(query.name ?? "")}
          @input=${typed}
        />
        <label class="check"
          ><input type="checkbox" .checked=${query.regex === "true"} @change=${toggleRegex} />Regex</label
        >
      </div>
    </header>
    ${found.problem ? html`<div class="note">${problemBox(found.problem)}</div>` : table(found.items, columns, { empty, order })}
    ${position.total > Number(PAGE_SIZES[0][0]) ? pager(position, "page", html`<span class="secondary">${sizes}</span>`) : nothing}
  </section>`;
}

/** For a list that came whole: draws one page of it. `parameter` holds the page number in the address. */
export function inPages(rows, query, parameter, draw) {
  const size = INNER_PAGE_SIZE;
  const page = Math.min(pageNumber(query[parameter]), Math.ceil(rows.length / size) || 1);
  return html`${draw(rows.slice((page - 1) * size, page * size))}
  ${rows.length > size ? pager({ page, size, total: rows.length }, parameter) : nothing}`;
}
