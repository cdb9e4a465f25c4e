import { html } from "../lit.js";
import { allClear, findingList } from "../widgets/findings.js";
import { inPages } from "../widgets/paging.js";
import { card, heading } from "../widgets/parts.js";

export const findingsPage = {
  section: "findings",
  title: () => "Findings",
  load: () => null,
  view: (_nothing, { findings, query }) =>
    html` ${heading("Findings", { about: ["What is wrong now, worst first. Each clears by itself once its cause is gone."] })}
    ${findings.length ? card("Needs attention", inPages(findings, query, "page", findingList)) : allClear}`,
};
