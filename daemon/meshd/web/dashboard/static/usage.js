// Who has used how much, as charts.

import { BarChart, colour } from "./chart.js";
import { html, Live } from "./live.js";
import { count, counted, duration, link, percent, size, sum, Table, Tabs, Tile } from "./parts.js";

const PERIODS = [["7 days", 7], ["30 days", 30], ["90 days", 90], ["A year", 365]];
const BARS = 15;
const DAY = 86400;
const hours = (seconds) => (seconds >= 3600 ? `${count(seconds / 3600)} h` : seconds ? duration(seconds) : "0");

function Bars({ title, rows, name, kind, across }) {
  const most = Math.max(...rows.map((row) => row[`${kind}_seconds`] ?? 0));
  const [scale, unit] = most >= 3600 ? [3600, "hours"] : most >= 120 ? [60, "minutes"] : [1, "seconds"];
  const evicted = (row) => row[`evicted_${kind}_seconds`] ?? 0;
  const amounts = { stacked: true, title: { display: true, text: `${kind.toUpperCase()} ${unit}` }, ticks: { maxTicksLimit: 6 } };
  const names = { stacked: true, grid: { display: false }, ticks: { maxRotation: 0, autoSkip: !across, autoSkipPadding: 24 } };
  const build = () => ({
    labels: rows.map(name),
    datasets: [
      { label: "Claimed", data: rows.map((row) => ((row[`${kind}_seconds`] ?? 0) - evicted(row)) / scale), backgroundColor: colour("active") },
      { label: "Claimed, then taken back by owners", data: rows.map((row) => evicted(row) / scale), backgroundColor: colour("warn") },
    ],
    options: { indexAxis: across ? "y" : "x", datasets: { bar: { maxBarThickness: 40 } }, scales: across ? { x: amounts, y: names } : { x: names, y: amounts } },
  });
  return html`<section class="card"><h2>${title}</h2><${BarChart} build=${build} height=${across ? 110 + 26 * rows.length : 240} label="${title}. The tables below have the figures." /></section>`;
}

function Usage({ usage, days, query }) {
  if (!usage.day.length) return html`<p class="empty">Nothing has run in this time.</p>`;
  const offers = new Map(Object.entries(usage.offers));
  const offered = { cpu: sum([...offers.values()], (each) => each.cpus), gpu: sum([...offers.values()], (each) => each.devices) };
  const total = (field) => sum(usage.day, (row) => row[field]);
  const hasGpus = offered.gpu > 0 || total("gpu_seconds") > 0;
  const kind = hasGpus && (query.of ?? (total("gpu_seconds") > 0 ? "gpu" : "cpu")) === "gpu" ? "gpu" : "cpu";
  const elapsed = usage.now - Date.parse(usage.day[0].day) / 1000;
  const share = (seconds, units) => (units ? percent(seconds / (units * elapsed)) : "–");
  const calendar = Array.from({ length: days }, (_, at) => new Date((usage.now - (days - 1 - at) * DAY) * 1000).toISOString().slice(0, 10));
  const byDay = calendar.map((day) => usage.day.find((row) => row.day === day) ?? { day });
  const ranked = (rows) => rows.toSorted((a, b) => b[`${kind}_seconds`] - a[`${kind}_seconds`]);
  const figures = [
    ["CPU time", (row) => hours(row.cpu_seconds), "number"],
    ...(hasGpus ? [["GPU time", (row) => hours(row.gpu_seconds), "number"]] : []),
    ["Runs", (row) => count(row.runs), "wide number"],
    ["Evictions", (row) => count(row.evictions), "wide number"],
  ];
  const claimed = (row) => share(row[`${kind}_seconds`], offers.get(row.member)?.[kind === "gpu" ? "devices" : "cpus"]);
  const dayName = ({ day }) => new Date(day).toLocaleDateString([], { month: "short", day: "numeric", timeZone: "UTC" });
  return html`<div class="tiles">
      ${hasGpus && html`<${Tile} label="GPU time claimed" value=${hours(total("gpu_seconds"))} note="${share(total("gpu_seconds"), offered.gpu)} of what ${counted(offered.gpu, "device")} could give" />`}
      <${Tile} label="CPU time claimed" value=${hours(total("cpu_seconds"))} note="${share(total("cpu_seconds"), offered.cpu)} of what ${counted(offered.cpu, "CPU")} could give" />
      <${Tile} label="CPU time really used" value=${hours(total("used_cpu_seconds"))} note="by ${counted(total("runs"), "run")} that ended" />
      <${Tile} label="Taken back by owners" value=${counted(total("evictions"), "run")} note="they had held ${hours(total("evicted_cpu_seconds"))} of CPU time${hasGpus ? ` and ${hours(total("evicted_gpu_seconds"))} of GPU time` : ""}" />
    </div>
    ${hasGpus && html`<div class="toolbar"><${Tabs} label="Which time" choices=${["gpu", "cpu"].map((of) => [`${of.toUpperCase()} time`, link("usage", { ...query, of }), of === kind])} /></div>`}
    <${Bars} title="By day" rows=${byDay} name=${dayName} kind=${kind} />
    <div class="pair">
      <${Bars} across title="By person" rows=${ranked(usage.user).slice(0, BARS)} name=${(row) => (row.user ?? "nobody").slice(0, 24)} kind=${kind} />
      <${Bars} across title="By member" rows=${ranked(usage.member).slice(0, BARS)} name=${(row) => row.member.slice(0, 24)} kind=${kind} />
      <${Table} label="Usage by person" rows=${ranked(usage.user).slice(0, 100)} id=${(row) => row.user}
        columns=${[["Person", (row) => row.user ?? "nobody", "grow"], ...figures, ["Stored", (row) => size(row.stored_bytes), "number"]]} />
      <${Table} label="Usage by member" rows=${ranked(usage.member).slice(0, 100)} id=${(row) => row.member}
        columns=${[["Member", (row) => row.member, "grow"], ...figures, [`${kind.toUpperCase()}s claimed`, claimed, "number"]]} />
    </div>
    <p class="muted small">Days are in UTC. Shares compare with today's machines, from ${dayName(usage.day[0])}. The tables stop at 100 rows; <code>meshd usage --csv</code> has them all.</p>`;
}

export function UsagePage({ query }) {
  const days = PERIODS.find(([, each]) => each === +query.days)?.[1] ?? 30;
  return html`<div class="toolbar">
      <h1 tabindex="-1">Usage</h1>
      <${Tabs} label="Period" choices=${PERIODS.map(([text, each]) => [text, link("usage", { ...query, days: each }), each === days])} />
    </div>
    <${Live} path="usage?days=${days}" every=${15} show=${(usage) => html`<${Usage} usage=${usage} days=${days} query=${query} />`} />`;
}
