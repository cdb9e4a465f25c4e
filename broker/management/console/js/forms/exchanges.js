import { go } from "../address.js";
import * as api from "../api.js";
import { quoted } from "../format.js";
import { ask, confirm } from "../widgets/dialog.js";
import { checkbox, pairList, select, sideBySide, text, vhostField } from "../widgets/fields.js";
import { addressOf } from "../widgets/links.js";
import { EXCHANGE_ARGUMENTS } from "./known-keys.js";

const TYPES = ["direct", "topic", "fanout", "headers", "x-delayed-message"];

export const addExchange = () =>
  ask({
    title: "Add an exchange",
    verb: "Add exchange",
    fields: [
      text("name", "Name", { required: true }),
      sideBySide(vhostField(), select("type", "Type", TYPES)),
      checkbox("durable", "Durable", { value: true, hint: "It survives a restart of the broker." }),
      checkbox("auto_delete", "Auto-delete", { hint: "It is deleted when its last binding is removed." }),
      checkbox("internal", "Internal", { hint: "Only other exchanges can publish to it." }),
      pairList("arguments", "Arguments", "argument", { known: EXCHANGE_ARGUMENTS }),
    ],
    async submit({ vhost, name, ...exchange }) {
      await api.create(api.exchangePath(vhost, name), exchange, `Exchange ${quoted(name)}`);
      go(addressOf.exchange({ vhost, name }));
      return `Added exchange ${quoted(name)}.`;
    },
  });

export const deleteExchange = ({ vhost, name }) =>
  confirm({
    title: `Delete exchange ${quoted(name)}?`,
    explanation: "Its bindings go with it, and a client that publishes to it will have its channel closed.",
    verb: "Delete",
    async submit() {
      await api.remove(api.exchangePath(vhost, name));
      go("#/exchanges");
      return `Deleted exchange ${quoted(name)}.`;
    },
  });
