// The part of the address after "#". Paths are RabbitMQ's, so that its links work here.
export const segment = (name) => encodeURIComponent(String(name).toWellFormed());

/** link`queues/${vhost}/${name}` */
export const link = (parts, ...names) => `#/${String.raw({ raw: parts }, ...names.map(segment))}`;

export function queryString(values) {
  const given = Object.entries(values).filter(([, value]) => value !== undefined && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export function currentAddress() {
  const [, path, query = ""] = location.hash.match(/^#?\/?([^?]*)(?:\?(.*))?$/);
  return { path: path.replace(/\/$/, ""), query: Object.fromEntries(new URLSearchParams(query)) };
}

export function go(hash) {
  location.hash = hash;
}

/** Changes a filter, an order or a page number, without a step in the browser's history. */
export function changeQuery(changes) {
  const { path, query } = currentAddress();
  location.replace(`#/${path}${queryString({ ...query, ...changes })}`);
}
