import * as api from "../api.js";
import { exportDefinitions, importDefinitions, renameCluster } from "../forms/definitions.js";
import { html } from "../lit.js";
import { actions, button, card, heading, note } from "../widgets/parts.js";

export const definitionsPage = {
  section: "definitions",
  title: () => "Definitions",
  load: () => api.get("cluster-name"),
  view: ({ name }) =>
    html` ${heading("Definitions")}
    ${card(
      "Export and import",
      note(
        "One JSON file, in RabbitMQ’s format, holds users, virtual hosts, permissions, policies, exchanges, queues and bindings. It holds no messages.",
      ),
      actions([button("Export", exportDefinitions, "quiet"), button("Import", importDefinitions, "quiet")]),
    )}
    ${card(
      "Cluster name",
      note(html`<bdi>${name}</bdi>`),
      button("Rename", () => renameCluster(name), "quiet"),
    )}`,
};
