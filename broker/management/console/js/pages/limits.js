import * as api from "../api.js";
import { USER_LIMITS, VHOST_LIMITS } from "../forms/limits.js";
import { html } from "../lit.js";
import { chosenVhost } from "../session.js";
import { limitsCard } from "../widgets/limits.js";
import { heading } from "../widgets/parts.js";

export const limitsPage = {
  section: "limits",
  byVhost: true,
  title: () => "Limits",
  load: () => Promise.all([api.get(api.inVhost("vhost-limits", chosenVhost())), api.get("user-limits")]),
  view: ([ofVhosts, ofUsers], { query }) =>
    html` ${heading("Limits")} ${limitsCard("Virtual hosts", VHOST_LIMITS, ofVhosts, query)}
    ${limitsCard("Users", USER_LIMITS, ofUsers, query)}`,
};
