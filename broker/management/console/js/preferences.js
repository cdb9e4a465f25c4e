// The person's choices, kept in the browser.
const DEFAULTS = { theme: "system", refreshS: "5", chartS: "600", vhost: "", pageSize: "50" };
const chosen = { ...DEFAULTS };
const storageKey = (name) => `leveret:${location.pathname}:${name}`;

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    // The browser forbids storage, so choices last as long as the page.
  }
}

withStorage((storage) => {
  for (const name in DEFAULTS) chosen[name] = storage.getItem(storageKey(name)) ?? DEFAULTS[name];
});

export const preference = (name) => chosen[name];

export function prefer(name, value) {
  chosen[name] = value;
  withStorage((storage) => storage.setItem(storageKey(name), value));
}
