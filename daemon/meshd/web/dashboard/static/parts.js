// Formats, and the small parts that pages share.

import { html } from "./live.js";

export const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 1 });
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => (share > 0 && share < 0.01 ? "<1%" : `${Math.round(share * 100)}%`);
export const sum = (things, amount) => things.reduce((total, each) => total + (amount(each) || 0), 0);

export function size(bytes) {
  if (bytes == null) return "–";
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${+(bytes / 1024 ** power).toPrecision(bytes / 1024 ** power < 1000 ? 3 : 4)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return seconds > 0 && seconds < 0.001 ? "<1 ms" : `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
  return `${Math.floor(whole / 86400)} d ${Math.floor((whole % 86400) / 3600)} h`;
}

export function moment(seconds) {
  const date = new Date(seconds * 1000);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit" });
}

export function link(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  return `#/${path}${given.size ? `?${given}` : ""}`;
}

const TONES = {
  good: ["done", "succeeded", "ready", "idle"],
  active: ["running", "working"],
  warn: ["held", "cancelling", "done-with-failures", "evicted", "starting"],
  bad: ["failed", "rejected", "expired", "lost", "down", "unhealthy"],
};

export function Badge({ word, tone }) {
  tone ??= Object.keys(TONES).find((each) => TONES[each].includes(word)) ?? "plain";
  return html`<span class="badge ${tone}">${word === "done-with-failures" ? "some failed" : word}</span>`;
}

export const JobState = ({ job }) => html`<${Badge} word=${job.held ? "held" : job.state} />`;

// `parts` are pairs of a tone and an amount.
export const Bar = ({ parts, of, label }) =>
  html`<div class="bar" role="img" aria-label=${label}>
    ${parts.map(([tone, amount]) => amount > 0 && html`<i class=${tone} style=${{ width: `${(100 * amount) / of}%` }} />`)}
  </div>`;

export function Progress({ job }) {
  if (job.service) return html`<span class="muted">${job.running} of ${counted(job.total, "replica")}</span>`;
  const text = `${count(job.succeeded)} of ${count(job.total)}`;
  const parts = [["good", job.succeeded], ["bad", job.failed], ["active faint", job.running]];
  return html`<${Bar} parts=${parts} of=${job.total} label="${text} succeeded" />
    <span class="muted small">${text}${job.failed > 0 && html`, <b class="bad-text">${count(job.failed)} failed</b>`}</span>`;
}

export const Tile = ({ label, value, note, children }) =>
  html`<div class="card tile">
    <span class="muted">${label}</span><strong>${value}</strong>${children}${note && html`<span class="muted small">${note}</span>`}
  </div>`;

// A column is a heading, a function from a row to its cell, and classes: `number`, or `wide` to drop it on a phone.
export const Table = ({ columns, rows, id, label }) =>
  html`<div class="card scroll" role="region" aria-label=${label} tabindex="0">
    <table>
      <thead><tr>${columns.map(([heading, , kind]) => html`<th scope="col" class=${kind}>${heading}</th>`)}</tr></thead>
      <tbody>
        ${rows.map((row) => html`<tr key=${id(row)}>${columns.map(([, cell, kind]) => html`<td class=${kind}>${cell(row)}</td>`)}</tr>`)}
      </tbody>
    </table>
  </div>`;

// `choices` are triples of a label, a link, and whether it is the current one.
export const Tabs = ({ choices, label }) =>
  html`<nav class="tabs" aria-label=${label}>
    ${choices.map(([text, href, current]) => html`<a href=${href} aria-current=${current ? "true" : null}>${text}</a>`)}
  </nav>`;

export const Pager = ({ text, previous, next }) =>
  (previous || next) &&
  html`<p class="pager">
    <span class="muted">${text}</span>${previous && html`<a href=${previous}>← Previous</a>`}${next && html`<a href=${next}>Next →</a>`}
  </p>`;
