import * as api from "./api.js";
import { html, render } from "./lit.js";
import { text, valuesOf } from "./widgets/fields.js";
import { problemBox } from "./widgets/parts.js";

const screen = (submit, { hint, problem }) =>
  html` <div class="login" role="main">
    <form class="card" method="post" @submit=${submit}>
      <h1 class="brand"><img src="icon.svg" alt="" width="32" height="32" />Leveret</h1>
      ${hint && html`<p class="muted">${hint}</p>`}
      ${text("username", "Username", { required: true, autocomplete: "username" })}
      ${text("password", "Password", { type: "password", autocomplete: "current-password" })}
      ${problemBox(problem)}
      <button class="primary">Log in</button>
    </form>
  </div>`;

export function showLogin(enter, state) {
  const app = document.getElementById("app");

  async function submit(event) {
    event.preventDefault();
    try {
      await api.post("login", valuesOf(event.target));
      await enter();
    } catch (error) {
      render(screen(submit, { problem: error.message }), app);
    }
  }

  document.title = "Log in · Leveret";
  render(screen(submit, state), app);
  app.querySelector("input").focus();
}
