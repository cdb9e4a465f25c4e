import { go, link } from "../address.js";
import * as api from "../api.js";
import { plural, quoted } from "../format.js";
import { loadVhosts } from "../session.js";
import { ask, confirm } from "../widgets/dialog.js";
import { checkbox, commaList, select, sideBySide, text } from "../widgets/fields.js";

const fieldsOf = (vhost = {}) => [
  text("description", "Description", { value: vhost.description }),
  sideBySide(
    text("tags", "Tags", { value: vhost.tags?.join(", "), hint: "Separated by commas." }),
    select("default_queue_type", "Default queue type", ["classic", "quorum"], {
      value: vhost.default_queue_type,
    }),
  ),
  checkbox("tracing", "Trace messages", {
    value: vhost.tracing,
    hint: "Copies every message to amq.rabbitmq.trace, which is slow.",
  }),
];

const bodyOf = (values) => ({ ...values, tags: commaList(values.tags) });

export const addVhost = () =>
  ask({
    title: "Add a virtual host",
    verb: "Add virtual host",
    fields: [text("name", "Name", { required: true }), ...fieldsOf()],
    async submit({ name, ...values }) {
      await api.create(api.path`vhosts/${name}`, bodyOf(values), `Virtual host ${quoted(name)}`);
      await loadVhosts();
      go(link`vhosts/${name}`);
      return `Added virtual host ${quoted(name)}.`;
    },
  });

export const editVhost = (vhost) =>
  ask({
    title: `Edit virtual host ${quoted(vhost.name)}`,
    verb: "Save",
    fields: fieldsOf(vhost),
    async submit(values) {
      await api.put(api.path`vhosts/${vhost.name}`, bodyOf(values));
      return `Saved virtual host ${quoted(vhost.name)}.`;
    },
  });

export const deleteVhost = ({ name, messages = 0 }) =>
  confirm({
    title: `Delete virtual host ${quoted(name)}?`,
    explanation: `All its queues, exchanges, policies and permissions go for good, and its connections are closed. It had ${plural(messages, "message")} at the last count.`,
    verb: "Delete",
    fields: [text("typed", "Type its name to confirm", { required: true })],
    async submit({ typed }) {
      if (typed !== name) throw new Error("That is not its name.");
      await api.remove(api.path`vhosts/${name}`);
      await loadVhosts();
      go("#/vhosts");
      return `Deleted virtual host ${quoted(name)}.`;
    },
  });
