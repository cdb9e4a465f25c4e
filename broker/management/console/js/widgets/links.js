// Links to the pages of objects. <bdi> keeps a name's writing direction from spilling over.
import { link } from "../address.js";
import { html } from "../lit.js";
import { may } from "../session.js";

const named = (href, name, allowed = true) =>
  allowed ? html`<a href=${href}><bdi>${name}</bdi></a>` : html`<bdi>${name}</bdi>`;

export const exchangeLabel = (name) => (name && name !== "amq.default" ? name : "(default exchange)");

export const addressOf = {
  queue: ({ vhost, name }) => link`queues/${vhost}/${name}`,
  exchange: ({ vhost, name }) => link`exchanges/${vhost}/${name || "amq.default"}`,
  connection: ({ name }) => link`connections/${name}`,
  channel: ({ name }) => link`channels/${name}`,
  node: ({ name }) => link`nodes/${name}`,
};

export const queueLink = (vhost, name) => named(addressOf.queue({ vhost, name }), name);
export const exchangeLink = (vhost, name) => named(addressOf.exchange({ vhost, name }), exchangeLabel(name));
export const connectionLink = (name, label = name) => named(addressOf.connection({ name }), label);
export const channelLink = (name) => named(addressOf.channel({ name }), name.replace(/ -> \S+/, ""));
export const nodeLink = (name) => named(addressOf.node({ name }), name, may("monitoring"));
export const userLink = (name) => named(link`users/${name}`, name, may("administrator"));
export const vhostLink = (name) => named(link`vhosts/${name}`, name, may("administrator"));
export const policyLink = (vhost, name) => named(link`policies/${vhost}/${name}`, name);
