// Forms and confirmations. They lie outside the page, where a refresh cannot touch them.
import { html, nothing, render } from "../lit.js";
import { refresh } from "../refresh.js";
import { valuesOf } from "./fields.js";
import { notify } from "./notice.js";
import { problemBox } from "./parts.js";

/**
 * `submit(values)` gives a sentence for a notice, or a template that then takes the form's place.
 * If it throws, the form stays, with the reason. With `danger`, the focus starts on Cancel.
 */
export function ask({ title, explanation, fields = [], verb, danger = false, submit }) {
  const dialog = document.createElement("dialog");
  const close = () => dialog.close();
  let busy = false;

  const draw = (problem) =>
    render(
      html`<form class="form" method="dialog" @submit=${submitted}>
        <h2>${title}</h2>
        ${explanation ? html`<p>${explanation}</p>` : nothing} ${fields.filter(Boolean)}
        ${problemBox(problem)}
        <footer class="actions">
          <button type="button" ?autofocus=${danger} @click=${close}>${busy ? "Close" : "Cancel"}</button>
          <button class="primary ${danger ? "danger" : ""}" aria-disabled=${busy}>${verb}</button>
        </footer>
      </form>`,
      dialog,
    );

  function report(outcome) {
    render(
      html`<div class="form">
        <h2>${title}</h2>
        ${outcome}
        <footer class="actions"><button class="primary" @click=${close}>Close</button></footer>
      </div>`,
      dialog,
    );
    // The outcome may be the only copy of something, so it is shown even if the form was closed meanwhile.
    if (!dialog.open) open();
    dialog.querySelector("footer button").focus();
  }

  async function submitted(event) {
    event.preventDefault();
    if (busy) return;
    busy = true;
    draw();
    try {
      const outcome = await submit(valuesOf(event.target));
      if (typeof outcome === "string") {
        close();
        notify(outcome);
      } else {
        report(outcome);
      }
    } catch (error) {
      busy = false;
      draw(error.message);
      if (dialog.open) dialog.querySelector("[role=alert]").scrollIntoView({ block: "nearest" });
      else notify(error.message);
    }
    refresh();
  }

  function open() {
    document.body.append(dialog);
    dialog.showModal();
  }

  dialog.ariaLabel = title;
  dialog.addEventListener("close", () => dialog.remove());
  draw();
  open();
}

export const confirm = (settings) => ask({ ...settings, danger: true });
