// Who is logged in, and what they may see.
import * as api from "./api.js";
import { prefer, preference } from "./preferences.js";

const IMPLIED_BY = { administrator: [], monitoring: ["administrator"], policymaker: ["administrator"] };

export const session = { user: null, vhosts: [] };

export const may = (tag) => [tag, ...IMPLIED_BY[tag]].some((one) => session.user?.tags.includes(one));

/** The vhost that lists are narrowed to, or "" for all. */
export const chosenVhost = () => preference("vhost");

/** Whether rows from several vhosts can be mixed in a list. */
export const manyVhosts = () => !chosenVhost() && session.vhosts.length > 1;

export async function loadVhosts() {
  session.vhosts = (await api.get("vhosts", { columns: "name", sort: "name" })).map((vhost) => vhost.name);
  if (!session.vhosts.includes(chosenVhost())) prefer("vhost", "");
}

export async function loadSession() {
  const user = await api.get("whoami");
  await loadVhosts();
  session.user = user;
}
