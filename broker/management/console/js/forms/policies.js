import { go } from "../address.js";
import * as api from "../api.js";
import { quoted } from "../format.js";
import { ask, confirm } from "../widgets/dialog.js";
import { number, pairList, select, sideBySide, text, vhostField } from "../widgets/fields.js";
import { POLICY_KEYS } from "./known-keys.js";

export const POLICY = { noun: "policy", path: "policies" };
export const OPERATOR_POLICY = { noun: "operator policy", path: "operator-policies" };
export const TARGETS = {
  all: "Queues and exchanges",
  queues: "Queues",
  classic_queues: "Classic queues",
  quorum_queues: "Quorum queues",
  streams: "Streams",
  exchanges: "Exchanges",
};

const pathOf = (kind, { vhost, name }) => `${kind.path}/${api.path`${vhost}/${name}`}`;

export const setPolicy = (kind, existing) =>
  ask({
    title: existing ? `Edit ${kind.noun} ${quoted(existing.name)}` : `New ${kind.noun}`,
    explanation:
      "It applies at once to all that it matches. A limit or a time to live can discard messages that are already queued.",
    verb: "Save",
    fields: [
      !existing && sideBySide(text("name", "Name", { required: true }), vhostField()),
      text("pattern", "Pattern", {
        value: existing?.pattern,
        required: !existing,
        hint: "A regular expression for names, such as ^orders\\.",
      }),
      sideBySide(
        select("apply-to", "Applies to", Object.entries(TARGETS), {
          value: existing?.["apply-to"] ?? "queues",
        }),
        number("priority", "Priority", {
          value: existing?.priority ?? 0,
          hint: "Only the highest match applies.",
        }),
      ),
      pairList("definition", "Definition", "setting", { value: existing?.definition, known: POLICY_KEYS }),
    ],
    async submit({ vhost = existing.vhost, name = existing.name, priority, ...policy }) {
      const save = existing ? api.put : api.create;
      await save(
        pathOf(kind, { vhost, name }),
        { ...policy, priority: Number(priority) },
        `The ${kind.noun} ${quoted(name)}`,
      );
      return `Saved ${kind.noun} ${quoted(name)}.`;
    },
  });

export const deletePolicy = (kind, policy) =>
  confirm({
    title: `Delete ${kind.noun} ${quoted(policy.name)}?`,
    explanation: "What it matches loses its settings at once, and may come under another that matches.",
    verb: "Delete",
    async submit() {
      await api.remove(pathOf(kind, policy));
      go("#/policies");
      return `Deleted ${kind.noun} ${quoted(policy.name)}.`;
    },
  });
