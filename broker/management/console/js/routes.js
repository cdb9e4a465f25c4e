// Which page an address names.
//
// A page is { section, title(names), load(context), view(data, context) }. The context has the names in
// the path, `query` and, for `view`, `findings`. A page that is `still` is not reloaded by the timer, and
// one that is `byVhost` can be narrowed to a vhost.
import { html } from "./lit.js";
import { channelPage, channelsPage } from "./pages/channels.js";
import { connectionPage, connectionsPage } from "./pages/connections.js";
import { definitionsPage } from "./pages/definitions.js";
import { exchangePage, exchangesPage } from "./pages/exchanges.js";
import { findingsPage } from "./pages/findings.js";
import { limitsPage } from "./pages/limits.js";
import { messagesPage } from "./pages/messages.js";
import { nodePage, nodesPage } from "./pages/nodes.js";
import { overviewPage } from "./pages/overview.js";
import { permissionsPage } from "./pages/permissions.js";
import { policiesPage, policyPage } from "./pages/policies.js";
import { queuePage } from "./pages/queue.js";
import { queuesPage } from "./pages/queues.js";
import { routePage } from "./pages/route.js";
import { searchPage } from "./pages/search.js";
import { userPage, usersPage } from "./pages/users.js";
import { vhostPage, vhostsPage } from "./pages/vhosts.js";

const ROUTES = Object.entries({
  "": overviewPage,
  findings: findingsPage,
  search: searchPage,
  nodes: nodesPage,
  "nodes/:name": nodePage,
  queues: queuesPage,
  "queues/:vhost/:name": queuePage,
  "queues/:vhost/:name/messages": messagesPage,
  exchanges: exchangesPage,
  "exchanges/:vhost/:name": exchangePage,
  "exchanges/:vhost/:name/route": routePage,
  connections: connectionsPage,
  "connections/:name": connectionPage,
  channels: channelsPage,
  "channels/:name": channelPage,
  policies: policiesPage,
  "policies/:vhost/:name": policyPage,
  vhosts: vhostsPage,
  "vhosts/:name": vhostPage,
  users: usersPage,
  "users/:name": userPage,
  permissions: permissionsPage,
  limits: limitsPage,
  definitions: definitionsPage,
  "cluster-name": definitionsPage,
}).map(([route, page]) => [new RegExp(`^${route.replace(/:(\w+)/g, "(?<$1>[^/]+)")}$`), page]);

const unknownPage = {
  title: () => "No such page",
  load: () => null,
  view: () =>
    html`<h1>No such page</h1>
      <p>Check the address, or go to the <a href="#/">overview</a>.</p>`,
};

export function findPage(path) {
  for (const [pattern, page] of ROUTES) {
    const match = path.match(pattern);
    if (!match) continue;
    try {
      const names = Object.entries(match.groups ?? {}).map(([key, name]) => [key, decodeURIComponent(name)]);
      return { page, names: Object.fromEntries(names) };
    } catch {
      break; // A broken escape.
    }
  }
  return { page: unknownPage, names: {} };
}
