import * as api from "../api.js";
import { quoted } from "../format.js";
import { loadSession, session } from "../session.js";
import { ask, confirm } from "../widgets/dialog.js";
import { select, text } from "../widgets/fields.js";

const scopeField = (label) =>
  select("vhost", label, [
    ["", "The whole broker"],
    ...session.vhosts.map((name) => [name, `Virtual host ${name}`]),
  ]);

export const exportDefinitions = () =>
  ask({
    title: "Export definitions",
    explanation: "A file for the whole broker holds the hashes of passwords. Keep it safe.",
    verb: "Download",
    fields: [scopeField("Of")],
    async submit({ vhost }) {
      const file = new Blob([await api.request("GET", api.inVhost("definitions", vhost))], {
        type: "application/json",
      });
      const download = `definitions-${new Date().toISOString().slice(0, 10)}.json`;
      const href = URL.createObjectURL(file);
      Object.assign(document.createElement("a"), { href, download }).click();
      URL.revokeObjectURL(href);
      return `Exported ${download}.`;
    },
  });

export const importDefinitions = () =>
  confirm({
    title: "Import definitions",
    explanation:
      "Users, permissions and policies in the file replace those of the same names. Nothing is deleted.",
    verb: "Import",
    fields: [text("file", "File", { type: "file", required: true }), scopeField("Into")],
    async submit({ file, vhost }) {
      await api.request("POST", api.inVhost("definitions", vhost), file);
      await loadSession();
      return `Imported ${quoted(file.name)}.`;
    },
  });

export const renameCluster = (current) =>
  ask({
    title: "Rename the cluster",
    verb: "Save",
    fields: [text("name", "Name", { value: current, required: true })],
    async submit({ name }) {
      await api.put("cluster-name", { name });
      return `The cluster is now ${quoted(name)}.`;
    },
  });
