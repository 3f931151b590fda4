// A job's runs over time, with a band for each member.

import { BarChart, colour } from "./chart.js";
import { html } from "./live.js";
import { counted, duration } from "./parts.js";

const ENDINGS = {
  succeeded: ["Succeeded", "good"],
  running: ["Running", "active"],
  failed: ["Failed", "bad"],
  evicted: ["Taken back by its owner", "warn"],
  stopped: ["Stopped", "plain"],
  lost: ["Lost with its member", "lost"],
};
const MAX_LANES = 60;
const STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400];

// Runs that overlap on a member get lanes of their own, as far as there is room.
function inLanes(spans) {
  const members = [...new Set(spans.map((span) => span.member))].sort((a, b) => String(a).localeCompare(b, "en", { numeric: true }));
  const most = Math.max(1, Math.min(8, Math.floor(MAX_LANES / members.length)));
  const [names, placed] = [[], []];
  for (const member of members) {
    const ends = [];
    // An empty lane parts one member's band from the next.
    if (names.length && most > 1) names.push("");
    for (const span of spans.filter((each) => each.member === member)) {
      let lane = ends.findIndex((end) => end <= span.start + 0.05);
      if (lane < 0) lane = ends.length < most ? ends.length : ends.indexOf(Math.min(...ends));
      ends[lane] = Math.max(ends[lane] ?? 0, span.end);
      placed.push({ x: [span.start, span.end], y: String(names.length + lane), span });
    }
    names.push(...ends.map((_, lane) => (lane ? "" : (member ?? "others"))));
  }
  return { names, placed };
}

function describe({ runs, index, member, start, end }) {
  return `${runs === 1 ? `item ${index}` : `${counted(runs, "run")} from item ${index}`} on ${member ?? "other members"}, ${duration(end - start)}`;
}

export function Timeline({ spans, onItem }) {
  if (!spans.length) return html`<p class="empty">Nothing has run yet.</p>`;
  const { names, placed } = inLanes(spans);
  const [first, last] = [Math.min(...spans.map((span) => span.start)), Math.max(...spans.map((span) => span.end))];
  const step = STEPS.find((each) => each * (innerWidth < 700 ? 3 : 8) >= last - first) ?? 86400 * Math.ceil((last - first) / 86400 / 6);
  const format = step >= 43200 ? { month: "short", day: "numeric" } : { hour: "2-digit", minute: "2-digit", second: step < 60 ? "2-digit" : undefined };
  const present = Object.entries(ENDINGS).filter(([ending]) => spans.some((span) => span.ending === ending));
  const spanOf = ({ datasetIndex, index }, chart) => chart.data.datasets[datasetIndex].data[index].span;
  const build = () => ({
    labels: names.map((_, lane) => String(lane)),
    datasets: present.map(([ending, [label, tone]], order) => ({
      label,
      order: -order,
      data: placed.filter((each) => each.span.ending === ending),
      backgroundColor: colour(tone),
      borderColor: colour("card"),
      borderWidth: { right: 1 },
      borderSkipped: false,
    })),
    options: {
      indexAxis: "y",
      datasets: { bar: { grouped: false, minBarLength: 4, categoryPercentage: 1, barPercentage: 0.8 } },
      scales: {
        x: { min: first, max: Math.max(last, first + 1), ticks: { stepSize: step, includeBounds: false, maxRotation: 0, callback: (at) => new Date(at * 1000).toLocaleString([], format) } },
        y: { grid: { display: false }, ticks: { autoSkip: false, callback: (lane) => names[lane].slice(0, 24) } },
      },
      plugins: { legend: { reverse: true }, tooltip: { callbacks: { title: ([item]) => item.dataset.label, label: (item) => describe(item.raw.span) } } },
      onClick: (_, [clicked], chart) => clicked && onItem(spanOf(clicked, chart).index),
    },
  });
  const totals = present.map(([ending, [label]]) => `${label}: ${spans.reduce((runs, span) => runs + (span.ending === ending ? span.runs : 0), 0)}`);
  return html`<div class="card"><${BarChart} build=${build} height=${80 + names.length * (names.length > 16 ? 14 : 22)} label="Runs by member. ${totals.join(", ")}" /></div>`;
}
