// Requests to the HTTP API. Addresses are relative, so the console works under any path prefix.
import { queryString, segment } from "./address.js";
import { quoted } from "./format.js";
import { parseJson } from "./json.js";

const READ_TIMEOUT_MS = 30_000;
export const SESSION_ENDED = "session-ended";

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** path`queues/${vhost}/${name}` */
export function path(parts, ...names) {
  // A browser resolves these even when they are escaped, and the request would reach another object.
  const dots = names.find((name) => name === "." || name === "..");
  if (dots) throw new ApiError(`A browser cannot address the name ${quoted(dots)}. Use leveretctl for it.`);
  return String.raw({ raw: parts }, ...names.map(segment));
}

export const exchangePath = (vhost, name) => path`exchanges/${vhost}/${name || "amq.default"}`;
export const queuePath = (vhost, name) => path`queues/${vhost}/${name}`;
export const inVhost = (kind, vhost) => (vhost ? `${kind}/${path`${vhost}`}` : kind);

function inWords(response, text) {
  if (response.status === 404) return "It does not exist, or no longer does.";
  let reason;
  try {
    reason = JSON.parse(text).reason;
  } catch {
    // A proxy's error page.
  }
  if (typeof reason !== "string") return `The server answered ${response.status} ${response.statusText}.`;
  return response.status === 401 ? `Not allowed: ${reason}` : reason;
}

export async function request(method, where, body, headers = {}) {
  let response, text;
  try {
    response = await fetch(`api/${where}`, {
      method,
      body,
      cache: "no-store",
      headers: {
        "X-Requested-With": "leveret-console",
        ...(body && { "Content-Type": "application/json" }),
        ...headers,
      },
      signal: method === "GET" ? AbortSignal.timeout(READ_TIMEOUT_MS) : undefined,
    });
    text = await response.text();
  } catch {
    const doubt = method === "GET" ? "" : " The request may or may not have been carried out.";
    throw new ApiError(`The broker did not answer.${doubt}`);
  }
  if (response.ok) return text;
  // 401 stands both for a refusal and for a session that is over.
  if (response.status === 401 && where === "whoami") dispatchEvent(new Event(SESSION_ENDED));
  else if (response.status === 401 && where !== "login") await request("GET", "whoami");
  throw new ApiError(inWords(response, text), response.status);
}

async function requestJson(method, where, value) {
  const text = await request(method, where, value && JSON.stringify(value));
  return text ? parseJson(text) : null;
}

export const get = (where, query = {}) => requestJson("GET", where + queryString(query));
export const put = (where, value) => requestJson("PUT", where, value);
export const post = (where, value) => requestJson("POST", where, value);
export const remove = (where) => requestJson("DELETE", where);

/** Null when there is no such object. */
export const find = (where) =>
  get(where).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

/** A PUT that would otherwise replace what is there without a word. */
export async function create(where, value, what) {
  if (await find(where)) throw new ApiError(`${what} already exists.`);
  await put(where, value);
}
