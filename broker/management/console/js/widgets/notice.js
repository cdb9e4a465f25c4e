// Says briefly that something was done.
import { html, nothing, render } from "../lit.js";

const SHOWN_MS = 6000;
let timer;

export function notify(message) {
  const place = document.getElementById("notice");
  render(html`<p>${message}</p>`, place);
  clearTimeout(timer);
  timer = setTimeout(() => render(nothing, place), SHOWN_MS);
}
