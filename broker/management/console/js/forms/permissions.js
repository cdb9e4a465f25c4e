import * as api from "../api.js";
import { quoted } from "../format.js";
import { ask, confirm } from "../widgets/dialog.js";
import { sideBySide, text, vhostField } from "../widgets/fields.js";

const subject = ({ user, vhost }) =>
  sideBySide(
    text("user", "User", { value: user, required: true, fixed: user !== undefined }),
    vhostField(vhost),
  );

const pattern = (known, name, label, hint) => text(name, label, { value: known[name] ?? ".*", hint });

/** `known` is an entry to change, or what is already known of a new one. */
export const setPermission = (known = {}) =>
  ask({
    title: "Set permissions",
    explanation:
      "Each is a regular expression for names of queues and exchanges. An empty one allows nothing.",
    verb: "Save",
    fields: [
      subject(known),
      pattern(known, "configure", "Configure", "Declare and delete."),
      pattern(known, "write", "Write", "Publish."),
      pattern(known, "read", "Read", "Consume, browse and purge."),
    ],
    async submit({ user, vhost, ...patterns }) {
      await api.put(api.path`permissions/${vhost}/${user}`, patterns);
      return `Set the permissions of ${quoted(user)} in ${quoted(vhost)}.`;
    },
  });

export const clearPermission = ({ user, vhost }) =>
  confirm({
    title: "Remove these permissions?",
    explanation: `User ${quoted(user)} will no longer be able to use virtual host ${quoted(vhost)}.`,
    verb: "Remove",
    async submit() {
      await api.remove(api.path`permissions/${vhost}/${user}`);
      return "Removed the permissions.";
    },
  });

export const setTopicPermission = (known = {}) =>
  ask({
    title: "Set topic permissions",
    explanation: "Each is a regular expression for the routing keys of one topic exchange.",
    verb: "Save",
    fields: [
      subject(known),
      text("exchange", "Exchange", {
        value: known.exchange,
        fixed: known.exchange !== undefined,
        required: true,
      }),
      pattern(known, "write", "Write", "Keys to publish with."),
      pattern(known, "read", "Read", "Keys to bind with."),
    ],
    async submit({ user, vhost, ...permission }) {
      await api.put(api.path`topic-permissions/${vhost}/${user}`, permission);
      return `Set the topic permissions of ${quoted(user)} in ${quoted(vhost)}.`;
    },
  });

export const clearTopicPermission = ({ user, vhost, exchange }) =>
  confirm({
    title: "Remove these topic permissions?",
    explanation: `User ${quoted(user)} will be able to use any routing key on exchange ${quoted(exchange)} in ${quoted(vhost)}.`,
    verb: "Remove",
    async submit() {
      await api.remove(api.path`topic-permissions/${vhost}/${user}/${exchange}`);
      return "Removed the topic permissions.";
    },
  });
