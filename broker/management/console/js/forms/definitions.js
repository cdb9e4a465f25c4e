import * as api from "../api.js";
import { plural, quoted } from "../format.js";
import { html } from "../lit.js";
import { loadSession, session } from "../session.js";
import { ask, confirm } from "../widgets/dialog.js";
import { checkbox, select, text } from "../widgets/fields.js";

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

const listOf = (lines) =>
  html`<ul class="lines" tabindex="0">
    ${lines.map((line) => html`<li>${line}</li>`)}
  </ul>`;

async function send(file, vhost, dryRun) {
  try {
    const where = api.inVhost("definitions", vhost) + (dryRun ? "?dry_run=true" : "");
    const answer = await api.request("POST", where, file);
    return answer ? JSON.parse(answer).warnings : [];
  } catch (error) {
    const count = error.message.split("\n").length;
    if (count > 1) error.message = `${quoted(file.name)} has several problems:\n${error.message}`;
    throw error;
  }
}

export const importDefinitions = () =>
  confirm({
    title: "Import definitions",
    explanation:
      "Users, permissions and policies in the file replace those of the same names. Nothing is deleted.",
    verb: "Import",
    fields: [
      text("file", "File", { type: "file", required: true }),
      scopeField("Into"),
      checkbox("dryRun", "Dry run", { hint: "Names the problems and warnings, and changes nothing." }),
    ],
    async submit({ file, vhost, dryRun }) {
      const warnings = await send(file, vhost, dryRun);
      await loadSession();
      const outcome = dryRun
        ? `Nothing is changed. ${quoted(file.name)} can be imported`
        : `Imported ${quoted(file.name)}`;
      if (!warnings.length) return dryRun ? html`<p role="status">${outcome}.</p>` : `${outcome}.`;
      return html`<p role="status">${outcome}, with ${plural(warnings.length, "warning")}:</p>
        ${listOf(warnings)}`;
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
