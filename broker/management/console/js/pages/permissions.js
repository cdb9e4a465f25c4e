import * as api from "../api.js";
import { html } from "../lit.js";
import { chosenVhost } from "../session.js";
import { heading } from "../widgets/parts.js";
import { loadPermissions, permissionCards } from "../widgets/permissions.js";

export const permissionsPage = {
  section: "permissions",
  byVhost: true,
  title: () => "Permissions",
  load: () => loadPermissions(chosenVhost() && api.path`vhosts/${chosenVhost()}/`),
  view: (permissions, { query }) =>
    html` ${heading("Permissions", { about: ["Which users may do what, in which virtual host."] })}
    ${permissionCards(permissions, {}, query)}`,
};
