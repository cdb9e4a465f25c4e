import * as api from "../api.js";
import { yesNo } from "../format.js";
import { USER_LIMITS } from "../forms/limits.js";
import { addUser, deleteUser, editUser } from "../forms/users.js";
import { html } from "../lit.js";
import { limitsCard } from "../widgets/limits.js";
import { userLink } from "../widgets/links.js";
import { loadPage, pagedTable } from "../widgets/paging.js";
import { button, heading, tags } from "../widgets/parts.js";
import { loadPermissions, permissionCards } from "../widgets/permissions.js";
import { column } from "../widgets/table.js";

const COLUMNS = [
  column("Name", (user) => userLink(user.name), "", "name"),
  column("Tags", (user) => tags(user.tags)),
  column("Has a password", (user) => yesNo(user.password_hash), "secondary"),
];

export const usersPage = {
  section: "users",
  title: () => "Users",
  load: ({ query }) => loadPage("users", query, "name,tags,password_hash"),
  view: (found, { query }) =>
    html` ${heading("Users", { buttons: [button("Add user", addUser, "primary")] })}
    ${pagedTable(found, COLUMNS, query, "users")}`,
};

export const userPage = {
  section: "users",
  title: ({ name }) => name,
  load: ({ name }) =>
    Promise.all([
      api.get(api.path`users/${name}`),
      loadPermissions(api.path`users/${name}/`),
      api.get(api.path`user-limits/${name}`),
    ]),
  view: ([user, permissions, limits], { query }) =>
    html` ${heading(user.name, {
      back: ["#/users", "Users"],
      about: [
        user.tags.length ? tags(user.tags) : "No tags",
        user.password_hash ? "Has a password" : "No login by password",
      ],
      buttons: [
        button("Edit user", () => editUser(user)),
        button("Delete", () => deleteUser(user), "danger"),
      ],
    })}
    ${permissionCards(permissions, { user: user.name }, query)}
    ${limitsCard("Limits", USER_LIMITS, limits, query, user.name)}`,
};
