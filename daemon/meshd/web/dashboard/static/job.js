// One job.

import { Component } from "./vendor/preact.js";
import { api, html, Live, refresh } from "./live.js";
import { Logs } from "./logs.js";
import { Badge, count, counted, duration, JobState, link, moment, Pager, Progress, size, Table, Tile } from "./parts.js";
import { Timeline } from "./timeline.js";

const MANY_ITEMS = 200;

class Actions extends Component {
  async act(action) {
    const { job } = this.props;
    if (action === "cancel" && !confirm(`Cancel job ${job.id}? Its running items are stopped.`)) return;
    this.setState({ busy: true, failure: null });
    try {
      const answer = await api(`jobs/${job.id}/${action}`, "POST");
      if (answer.job !== job.id) location.hash = link(`jobs/${answer.job}`);
      refresh();
    } catch (error) {
      this.setState({ failure: error.message });
    }
    this.setState({ busy: false });
  }

  render({ job }, { busy, failure }) {
    const button = (action, text) => html`<button disabled=${busy} class=${action} onClick=${() => this.act(action)}>${text}</button>`;
    const left = job.total - job.succeeded;
    return html`<div class="actions">
      ${failure && html`<span class="bad-text" role="alert">${failure}</span>`}
      ${["waiting", "running"].includes(job.state) && [job.held ? button("release", "Release") : button("hold", "Hold"), button("cancel", "Cancel")]}
      ${job.final && left > 0 && !job.service && button("retry", `Retry ${counted(left, "item")}`)}
    </div>`;
  }
}

function Facts({ job }) {
  const { use } = job;
  const holds = [job.cpus && counted(job.cpus, "CPU"), job.gpus && counted(job.gpus, "device")].filter(Boolean).join(", ");
  const pace = job.left != null ? `about ${duration(Math.max(1, job.left))} left` : `submitted ${moment(job.submitted_at)}`;
  return html`<div class="tiles">
    <${Tile} label=${job.service ? "Replicas" : "Progress"} value=${job.service ? job.running : `${Math.floor((100 * (job.succeeded + job.failed)) / (job.total || 1))}%`}><${Progress} job=${job} /><//>
    <${Tile} label="Elapsed" value=${duration(job.seconds)} note=${pace} />
    ${!job.final && html`<${Tile} label="Running" value=${count(job.running)} note=${[holds && `holds ${holds}`, job.queued && `${count(job.queued)} queued`].filter(Boolean).join("; ")} />`}
    ${use?.seconds > 0 && html`
      <${Tile} label="CPUs used by an item" value=${(use.cpu_seconds / use.seconds).toFixed(2)} note="of ${count(use.cpus)} claimed; ${duration(use.seconds / use.runs)} a run" />
      <${Tile} label="Peak memory" value=${size(use.peak_memory)} note=${use.memory ? `of ${size(use.memory)} claimed` : "none claimed"} />`}
  </div>`;
}

function Why({ job }) {
  const columns = [
    ["Member", (pick) => pick.member],
    ["Verdict", (pick) => html`<${Badge} word=${pick.eligible ? "can run it" : "cannot"} tone=${pick.eligible ? "good" : "plain"} />`],
    ["Why", (pick) => pick.reason ?? (pick.score == null ? "" : `score ${pick.score.toFixed(2)}`), "grow"],
  ];
  const show = ({ reason, picks, count: all }) => html`${reason && reason !== job.reason && html`<p>${reason}</p>`}
    <${Table} label="Each member's pick" columns=${columns} rows=${picks} id=${(pick) => pick.member} />
    ${all > picks.length && html`<p class="muted small">The best ${picks.length}. <code>meshd explain ${job.id}</code> lists more.</p>`}`;
  return html`<${Live} path="jobs/${job.id}/why" every=${3} version=${job.state + job.held} show=${show} />`;
}

function Failures({ job, itemLink }) {
  const show = ({ groups, others, read }) => html`<ul class="card rows failures">
      ${groups.map((group) => html`<li>
        <span><code>${group.example}</code><br />
          <span class="small muted">item${group.count > 1 && "s"} ${group.indexes.map((index) => html`<a href=${itemLink(index)}>${index}</a>${" "}`)}${group.count > group.indexes.length && "…"}</span></span>
        <b class="right">${counted(group.count, "item")}</b>
      </li>`)}
      ${others > 0 && html`<li class="muted">${counted(others, "item")} with other errors</li>`}
    </ul>
    ${read < job.failed && html`<p class="muted small">Of the first ${count(read)} failures.</p>`}`;
  return html`<h2>Failures</h2><${Live} path="jobs/${job.id}/failures" every=${job.final ? null : 30} version=${Math.min(job.failed, 100) + job.state} show=${show} />`;
}

function Items({ job, query, itemLink }) {
  const after = +query.after || 0;
  const to = (start) => link(`jobs/${job.id}`, { ...query, after: start || null });
  const columns = [
    ["Item", (row) => html`<a href=${itemLink(row.index)}>${row.index}</a>`],
    ["State", (row) => html`<${Badge} word=${row.state} />`],
    ["Input", (row) => row.input?.slice(0, 80), "wide grow"],
    ["Member", (row) => row.member],
    ["Runs", (row) => row.runs || "", "wide number"],
    ["Time", (row) => duration(row.seconds), "number"],
    ["CPU time", (row) => duration(row.cpu_seconds), "wide number"],
    ["Memory", (row) => size(row.peak_memory), "wide number"],
    ["Files", ({ files }) => files && html`<a href=${files.link} download>${counted(files.count, "file")}, ${size(files.size)}</a>`, "number"],
  ];
  const needs = { Input: "input", Files: "files" };
  const show = ({ items, next, rows }) => html`<${Table} label="Items" columns=${columns.filter(([name]) => !needs[name] || items.some((row) => row[needs[name]]))} rows=${items} id=${(row) => row.index} />
    <${Pager} text="${count(after + 1)} to ${count(after + items.length)} of ${count(job.total)}" previous=${after > 0 && to(Math.max(0, after - rows))} next=${next != null && to(next)} />`;
  return html`<h2>Items</h2><${Live} path="jobs/${job.id}/items?after=${after}" every=${job.final ? null : 3} version=${job.state} show=${show} />`;
}

function Work({ job, spans, query }) {
  const itemLink = (item) => link(`jobs/${job.id}`, { ...query, item });
  const waits = !job.final && job.queued > 0;
  const why = job.running === 0 || query.why;
  const { item } = query;
  return html`
    ${waits && why && html`<h2>Why it waits</h2><${Why} job=${job} />`}
    ${waits && !why && html`<p><a href=${link(`jobs/${job.id}`, { ...query, why: 1 })}>Why do the other items wait?</a></p>`}
    ${job.failed > 0 && html`<${Failures} job=${job} itemLink=${itemLink} />`}
    <h2>Timeline</h2>
    <${Timeline} spans=${spans} onItem=${(index) => (location.hash = itemLink(index))} />
    <div class="toolbar">
      <h2 id="output" tabindex="-1">${item == null ? "Output" : `Output of item ${item}`}</h2>
      ${item != null && html`<a href=${itemLink(null)}>Show every item's</a>`}
    </div>
    <${Logs} key=${item ?? "all"} job=${job.id} item=${item} latest=${item == null && job.succeeded + job.failed > MANY_ITEMS} />
    ${!job.service && job.total > 0 && html`<${Items} job=${job} query=${query} itemLink=${itemLink} />`}`;
}

export function JobPage({ id, query }) {
  const show = ({ job, spans, private: hidden }) => html`
    <div class="toolbar">
      <h1 tabindex="-1">Job ${job.id}${job.name && html` <span class="muted">${job.name}</span>`}</h1>
      <${JobState} job=${job} />
      ${!hidden && html`<${Actions} job=${job} />`}
    </div>
    <p class="muted">
      ${job.user && html`By <a href=${link("jobs", { user: job.user })}>${job.user}</a>${job.program ? ": " : ""}`}${job.program && html`<code>${job.program}</code>`}
      ${job.retry_of && html`${" "}retries <a href=${link(`jobs/${job.retry_of}`)}>job ${job.retry_of}</a>`}
    </p>
    ${[job.reason, job.warning, job.use?.advice].map((text) => text && html`<p class="notice">${text}</p>`)}
    <${Facts} job=${job} />
    ${hidden && html`<p class="empty">Only ${job.user ?? "its owner"} and administrators see its command, output and files.</p>`}
    ${!hidden && job.state !== "rejected" && html`<${Work} job=${job} spans=${spans} query=${query} />`}`;
  return html`<${Live} path="jobs/${id}" show=${show} />`;
}
