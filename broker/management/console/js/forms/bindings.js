import * as api from "../api.js";
import { quoted } from "../format.js";
import { ask, confirm } from "../widgets/dialog.js";
import { pairList, select, sideBySide, text } from "../widgets/fields.js";
import { BINDING_ARGUMENTS } from "./known-keys.js";

const pathOf = ({ vhost, source, destination_type: type, destination }) =>
  api.path`bindings/${vhost}/e/${source}/${type[0]}/${destination}`;

/** `known` has the vhost and one end. The form asks for the other. */
export const bind = (known) =>
  ask({
    title: known.source ? `Bind from ${quoted(known.source)}` : `Bind to ${quoted(known.destination)}`,
    verb: "Bind",
    fields: [
      known.source
        ? sideBySide(
            text("destination", "To", { required: true }),
            select("destination_type", "Kind", [
              ["queue", "Queue"],
              ["exchange", "Exchange"],
            ]),
          )
        : text("source", "From exchange", { required: true }),
      text("routing_key", "Routing key"),
      pairList("arguments", "Arguments", "argument", { known: BINDING_ARGUMENTS }),
    ],
    async submit(values) {
      const binding = { ...known, ...values };
      try {
        await api.post(pathOf(binding), { routing_key: binding.routing_key, arguments: binding.arguments });
      } catch (error) {
        if (error.status !== 404) throw error;
        const [kind, name] = known.source
          ? [binding.destination_type, binding.destination]
          : ["exchange", binding.source];
        throw new Error(`There is no ${kind} ${quoted(name)} in this virtual host.`);
      }
      return `Bound ${quoted(binding.source)} to ${quoted(binding.destination)}.`;
    },
  });

export const unbind = (binding) =>
  confirm({
    title: "Remove this binding?",
    explanation: `It takes messages with the key ${quoted(binding.routing_key)} from ${quoted(binding.source)} to ${quoted(binding.destination)}.`,
    verb: "Unbind",
    async submit() {
      await api.remove(`${pathOf(binding)}/${api.path`${binding.properties_key}`}`);
      return "Removed the binding.";
    },
  });
