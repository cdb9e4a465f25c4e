import * as api from "../api.js";
import { quoted } from "../format.js";
import { ask, confirm } from "../widgets/dialog.js";
import { number, select, text, vhostField } from "../widgets/fields.js";

export const VHOST_LIMITS = {
  owner: "vhost",
  label: "Virtual host",
  names: ["max-connections", "max-queues"],
};
export const USER_LIMITS = { owner: "user", label: "User", names: ["max-connections", "max-channels"] };

const pathOf = (kind, limit) => api.path`${kind.owner}-limits/${limit[kind.owner]}/${limit.name}`;

export const setLimit = (kind, known = {}) =>
  ask({
    title: "Set a limit",
    verb: "Save",
    fields: [
      kind === VHOST_LIMITS
        ? vhostField(known.vhost)
        : text("user", "User", { value: known.user, required: true, fixed: known.user !== undefined }),
      select("name", "Limit", known.name ? [known.name] : kind.names),
      number("value", "Value", {
        value: known.value,
        required: true,
        hint: "0 allows none, and -1 any number.",
      }),
    ],
    async submit(limit) {
      await api.put(pathOf(kind, limit), { value: Number(limit.value) });
      return `Set ${limit.name} of ${quoted(limit[kind.owner])}.`;
    },
  });

export const clearLimit = (kind, limit) =>
  confirm({
    title: `Remove ${limit.name} of ${quoted(limit[kind.owner])}?`,
    verb: "Remove",
    async submit() {
      await api.remove(pathOf(kind, limit));
      return "Removed the limit.";
    },
  });
