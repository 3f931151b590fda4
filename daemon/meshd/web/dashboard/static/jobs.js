// The list of jobs.

import { html, Live } from "./live.js";
import { count, duration, JobState, link, moment, Pager, Progress, Table, Tabs } from "./parts.js";

const GROUPS = [["All", undefined], ["Open", "open"], ["Ended", "ended"], ["Unsuccessful", "unsuccessful"]];

export function JobsPage({ query, me }) {
  const { state, user } = query;
  const skip = +query.skip || 0;
  const columns = [
    ["Job", (job) => html`<a class="title" href=${link(`jobs/${job.id}`)}><b>${job.id}</b> ${job.name ?? job.program ?? html`<i class="muted">${job.state === "rejected" ? "" : "private"}</i>`}</a>
      ${job.reason && html`<span class="muted small reason">${job.reason}</span>`}`, "grow"],
    ["State", (job) => html`<${JobState} job=${job} />`],
    ["User", (job) => job.user && html`<a class="quiet" href=${link("jobs", { state, user: job.user })}>${job.user}</a>`, "wide"],
    ["Progress", (job) => html`<${Progress} job=${job} />`, "progress"],
    ["Submitted", (job) => moment(job.submitted_at), "wide number"],
    ["Elapsed", (job) => duration(job.seconds), "wide number"],
    ["Left", (job) => (job.left == null ? "" : duration(Math.max(1, job.left))), "wide number"],
  ];
  const list = ({ jobs, matching, rows }) => {
    if (!jobs.length && (state || user || skip)) return html`<p class="empty">No job matches.</p>`;
    if (!jobs.length) return html`<p class="empty">No jobs yet. Start one with <code>meshd submit -- COMMAND</code>.</p>`;
    return html`<${Table} label="Jobs" columns=${columns} rows=${jobs} id=${(job) => job.id} />
      <${Pager} text="${count(skip + 1)} to ${count(skip + jobs.length)} of ${count(matching)}"
        previous=${skip > 0 && link("jobs", { state, user, skip: Math.max(0, skip - rows) })} next=${skip + rows < matching && link("jobs", { state, user, skip: skip + rows })} />`;
  };
  const people = [...new Set([me?.user, user].filter(Boolean))].map((name) => [name === me?.user ? "Mine" : name, link("jobs", { state, user: name }), name === user]);
  return html`<div class="toolbar">
      <h1 tabindex="-1">Jobs</h1>
      <${Tabs} label="Which jobs" choices=${GROUPS.map(([text, group]) => [text, link("jobs", { state: group, user }), group === state])} />
      <${Tabs} label="Whose jobs" choices=${[["Everyone's", link("jobs", { state }), !user], ...people]} />
    </div>
    <${Live} path=${link("jobs", { state, user, skip }).slice(2)} show=${list} />`;
}
