import * as api from "../api.js";
import { deletePolicy, OPERATOR_POLICY, POLICY, setPolicy, TARGETS } from "../forms/policies.js";
import { html } from "../lit.js";
import { chosenVhost, may } from "../session.js";
import { policyLink } from "../widgets/links.js";
import { inPages } from "../widgets/paging.js";
import { button, card, code, facts, heading, pairs } from "../widgets/parts.js";
import { actionsColumn, column, countColumn, table, vhostLine } from "../widgets/table.js";

const mayChange = (kind) => may(kind === POLICY ? "policymaker" : "administrator");
const target = (policy) => TARGETS[policy["apply-to"]] ?? policy["apply-to"];

function policyTable(kind, policies, query, empty) {
  const name = (policy) =>
    kind === POLICY ? policyLink(policy.vhost, policy.name) : html`<bdi>${policy.name}</bdi>`;
  const onPhone = (policy) =>
    html`<small class="on-phone">${code(policy.pattern)}${pairs(policy.definition)}</small>`;
  const columns = [
    column("Name", (policy) => html`${name(policy)}${vhostLine(policy)}${onPhone(policy)}`),
    column("Pattern", (policy) => code(policy.pattern), "secondary"),
    column("Applies to", target, "optional"),
    column("Definition", (policy) => pairs(policy.definition), "secondary"),
    countColumn("Priority", "priority", "secondary"),
    mayChange(kind) &&
      actionsColumn((policy) => [
        button("Edit", () => setPolicy(kind, policy), "quiet"),
        button("Delete", () => deletePolicy(kind, policy), "quiet"),
      ]),
  ];
  return inPages(policies, query, kind.path, (rows) => table(rows, columns, { empty }));
}

export const policiesPage = {
  section: "policies",
  byVhost: true,
  title: () => "Policies",
  load: () =>
    Promise.all([POLICY, OPERATOR_POLICY].map((kind) => api.get(api.inVhost(kind.path, chosenVhost())))),
  view: ([policies, operatorPolicies], { query }) =>
    html` ${heading("Policies", { buttons: [mayChange(POLICY) && button("Add policy", () => setPolicy(POLICY), "primary")] })}
      <section class="card">
        ${policyTable(POLICY, policies, query, "None. A policy gives settings to every queue or exchange whose name it matches.")}
      </section>
      ${card(
        "Operator policies",
        policyTable(
          OPERATOR_POLICY,
          operatorPolicies,
          query,
          "None. An operator policy caps what policies and arguments may ask for.",
        ),
        mayChange(OPERATOR_POLICY) &&
          button("Add operator policy", () => setPolicy(OPERATOR_POLICY), "quiet"),
      )}`,
};

export const policyPage = {
  section: "policies",
  title: ({ name }) => name,
  load: ({ vhost, name }) => api.get(api.path`policies/${vhost}/${name}`),
  view: (policy) =>
    html` ${heading(policy.name, {
      back: ["#/policies", "Policies"],
      about: [html`Virtual host <bdi>${policy.vhost}</bdi>`],
      buttons: mayChange(POLICY)
        ? [
            button("Edit", () => setPolicy(POLICY, policy)),
            button("Delete", () => deletePolicy(POLICY, policy), "danger"),
          ]
        : [],
    })}
    ${card(
      "Details",
      facts([
        ["Pattern", code(policy.pattern)],
        ["Applies to", target(policy)],
        ["Priority", policy.priority],
        ["Definition", pairs(policy.definition)],
      ]),
    )}`,
};
