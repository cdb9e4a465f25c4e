import * as api from "../api.js";
import { VHOST_LIMITS } from "../forms/limits.js";
import { switchProtection } from "../forms/protection.js";
import { addVhost, deleteVhost, editVhost } from "../forms/vhosts.js";
import { html } from "../lit.js";
import { lengthChart, MESSAGE_RATES, rateChart, samplesQuery } from "../widgets/charts.js";
import { limitsCard } from "../widgets/limits.js";
import { vhostLink } from "../widgets/links.js";
import { loadPage, pagedTable } from "../widgets/paging.js";
import { button, heading, tags } from "../widgets/parts.js";
import { loadPermissions, permissionCards } from "../widgets/permissions.js";
import { column, countColumn, rateColumn } from "../widgets/table.js";

const FIELDS = [
  "name,description,tags,tracing,default_queue_type,protected_from_deletion",
  "messages_ready,messages_unacknowledged",
  "message_stats.publish_details.rate,message_stats.deliver_get_details.rate",
].join();

const features = (vhost) =>
  tags([
    ...(vhost.tags ?? []),
    vhost.default_queue_type === "quorum" && "quorum by default",
    vhost.tracing && "tracing",
    vhost.protected_from_deletion && "protected",
  ]);

const COLUMNS = [
  column(
    "Name",
    (vhost) => html`${vhostLink(vhost.name)}<small><bdi>${vhost.description}</bdi></small>`,
    "",
    "name",
  ),
  column("Tags", features, "secondary"),
  countColumn("Ready", "messages_ready"),
  countColumn("Unacked", "messages_unacknowledged"),
  rateColumn("In", "publish", "secondary"),
  rateColumn("Out", "deliver_get", "secondary"),
];

export const vhostsPage = {
  section: "vhosts",
  title: () => "Virtual hosts",
  load: ({ query }) => loadPage("vhosts", query, FIELDS),
  view: (found, { query }) =>
    html` ${heading("Virtual hosts", { buttons: [button("Add virtual host", addVhost, "primary")] })}
    ${pagedTable(found, COLUMNS, query, "virtual hosts")}`,
};

export const vhostPage = {
  section: "vhosts",
  title: ({ name }) => name,
  load: ({ name }) =>
    Promise.all([
      api.get(api.path`vhosts/${name}`, samplesQuery(["lengths", "msg_rates"], { long: true })),
      loadPermissions(api.path`vhosts/${name}/`),
      api.get(api.path`vhost-limits/${name}`),
    ]),
  view: ([vhost, permissions, limits], { query }) =>
    html` ${heading(vhost.name, {
      back: ["#/vhosts", "Virtual hosts"],
      about: [vhost.description && html`<bdi>${vhost.description}</bdi>`, features(vhost)],
      buttons: [
        button("Edit virtual host", () => editVhost(vhost)),
        button(vhost.protected_from_deletion ? "Lift protection" : "Protect", () => switchProtection(vhost)),
        !vhost.protected_from_deletion && button("Delete", () => deleteVhost(vhost), "danger"),
      ],
    })}
    ${rateChart(vhost, MESSAGE_RATES, { long: true })} ${lengthChart(vhost, { long: true })}
    ${permissionCards(permissions, { vhost: vhost.name }, query)}
    ${limitsCard("Limits", VHOST_LIMITS, limits, query, vhost.name)}`,
};
