// The fleet: each member and device, and who holds it.

import { html, Live } from "./live.js";
import { Badge, Bar, count, counted, duration, link, Pager, percent, size, sum, Tabs, Tile } from "./parts.js";

const CARDS = 48;
const HOLDERS = 4;
const SHOWN = {
  all: () => true,
  working: (member) => member.holders.length,
  owners: (member) => member.up && (member.busy || member.unavailable),
  faults: (member) => !member.up || faults(member).length,
};
const NAMES = { all: "All", working: "Working", owners: "With owners", faults: "Faulty" };

const faults = (member) => [
  ...member.devices.filter((each) => !each.healthy).map((each) => `${each.key} is unhealthy: ${each.problem ?? "no reason given"}`),
  ...Object.entries(member.device_errors).map(([backend, why]) => `${backend} probe: ${why}`),
  ...Object.entries(member.failed).map(([program, why]) => `${program} failed here: ${why}`),
];

function state(member) {
  if (!member.up) return ["down"];
  if (member.unavailable) return ["takes no work", "warn"];
  if (member.cordoned) return ["cordoned", "warn"];
  if (member.busy) return ["owner is busy", "warn"];
  return [member.holders.length ? "working" : "idle"];
}

const Holder = ({ holder }) => html`<a href=${link(`jobs/${holder.job}`)}>${holder.user ? `${holder.user}, ` : ""}job ${holder.job}</a>`;

function Device({ device, member }) {
  const held = member.holders.filter((each) => each.devices.includes(device.key));
  const use = [device.utilization != null && `${percent(device.utilization)} busy`, device.memory && `${size(device.memory_used ?? 0)} of ${size(device.memory)}`];
  let who = held.map((each, at) => html`${at > 0 && "; "}<${Holder} holder=${each} />`);
  if (!held.length) who = html`<span class="muted">${device.claimed ? "claimed" : member.unavailable || member.cordoned ? "not on offer" : "free"}</span>`;
  if (device.unavailable) who = html`<span class="warn-text">${device.unavailable}</span>`;
  if (!device.healthy) who = html`<${Badge} word="unhealthy" />`;
  return html`<li>
    <span><b>${device.key}</b> ${device.name}<br /><span class="muted small">${use.filter(Boolean).join(" · ")}</span></span>
    <span class="right">${who}</span>
  </li>`;
}

function Member({ member }) {
  const [word, tone] = state(member);
  const cpus = member.cpus ?? 0;
  const others = Math.min((member.others_cpu ?? 0) * cpus, Math.max(0, cpus - member.cpus_claimed));
  const claims = `${count(member.cpus_claimed)} of ${counted(cpus, "CPU")} claimed`;
  const free = member.memory_available != null && `${size(member.memory_available)} free`;
  const note = member.unavailable ?? member.busy;
  return html`<article class="card member ${member.up ? "" : "down"}">
    <header><h3>${member.name}</h3>${member.leader && html`<span class="muted small">leads</span>`}<${Badge} word=${word} tone=${tone} /></header>
    ${member.up && html`
      <${Bar} parts=${[["active", member.cpus_claimed], ["plain", others]]} of=${cpus} label=${claims} />
      <p class="muted small split"><span>${claims}</span><span>${free}</span></p>
      ${member.others_cpu >= 0.1 && html`<p class="muted small">Other programs use ${percent(member.others_cpu)} of its CPUs.</p>`}
      ${note && html`<p class="warn-text small">${note}</p>`}
      ${faults(member).map((fault) => html`<p class="bad-text small">${fault}</p>`)}
      <ul class="rows">
        ${member.holders.slice(0, HOLDERS).map((each) => html`<li><${Holder} holder=${each} /><span class="muted right">${counted(each.cpus, "CPU")}</span></li>`)}
        ${member.holders.length > HOLDERS && html`<li class="muted">and ${counted(member.holders.length - HOLDERS, "more job")}</li>`}
      </ul>
      <ul class="rows devices">${member.devices.map((each) => html`<${Device} key=${each.key} device=${each} member=${member} />`)}</ul>`}
  </article>`;
}

function Totals({ fleet }) {
  const up = fleet.members.filter((each) => each.up);
  const [claimed, cpus] = [sum(up, (each) => each.cpus_claimed), sum(up, (each) => each.cpus)];
  const devices = up.flatMap((each) => each.devices);
  const [held, owned] = [devices.filter((each) => each.claimed).length, devices.filter((each) => each.unavailable && !each.claimed).length];
  const notes = [[fleet.members.length - up.length, "down"], [up.filter(SHOWN.owners).length, "with owners"]];
  const full = Math.max(0, ...fleet.store.map((each) => (each.size ? each.used / each.size : 0)));
  return html`<div class="tiles">
    <${Tile} label="Members up" value=${count(up.length)} note=${notes.filter(([n]) => n).map(([n, text]) => `${count(n)} ${text}`).join(", ")} />
    <${Tile} label="CPUs claimed" value="${count(claimed)} of ${count(cpus)}"><${Bar} parts=${[["active", claimed]]} of=${cpus} label=${percent(claimed / cpus || 0)} /><//>
    ${devices.length > 0 && html`<${Tile} label="Devices claimed" value="${count(held)} of ${count(devices.length)}" note=${owned > 0 && `${count(owned)} kept by owners`}>
      <${Bar} parts=${[["active", held], ["warn", owned]]} of=${devices.length} label=${percent(held / devices.length)} />
    <//>`}
    <${Tile} label="Open jobs" value=${html`<a href=${link("jobs", { state: "open" })}>${count(fleet.open)}</a>`} note="${count(fleet.finished)} ended" />
    <${Tile} label="Store" value=${size(sum(fleet.store, (each) => each.used))} note=${full >= 0.8 ? "nearly full: forget some jobs" : `${percent(full)} full`}>
      <${Bar} parts=${[[full >= 0.8 ? "bad" : "active", full]]} of=${1} label="${percent(full)} full" />
    <//>
  </div>`;
}

function Event({ event }) {
  const { job, member, user, state, why, error } = event.fields;
  const rest = [member && `on ${member}`, user && `(${user})`, state, why ?? error].filter(Boolean).join(" ");
  return html`<li>
    <span class=${event.level === "info" ? "" : "warn-text"}>${event.event}${job && html`: <a href=${link(`jobs/${job}`)}>job ${job}</a>`} <span class="muted">${rest}</span></span>
    <span class="muted right">${event.age < 10 ? "just now" : `${duration(event.age)} ago`}</span>
  </li>`;
}

export function FleetPage({ query }) {
  const [show, skip, name] = [Object.hasOwn(SHOWN, query.show) ? query.show : "all", +query.skip || 0, query.name ?? ""];
  const search = (event) => location.replace(link("", { show: query.show, name: event.target.value }));
  const page = (fleet) => {
    const found = fleet.members.filter((each) => SHOWN[show](each) && each.name.includes(name)).sort((a, b) => b.up - a.up);
    const tabs = Object.keys(SHOWN).map((key) => [`${NAMES[key]} ${count(fleet.members.filter(SHOWN[key]).length)}`, link("", { show: key, name }), key === show]);
    return html`<${Totals} fleet=${fleet} />
      <div class="toolbar">
        <h2>Members</h2>
        <${Tabs} label="Which members" choices=${tabs} />
        ${(fleet.members.length > 12 || name) && html`<input type="search" aria-label="Find a member" placeholder="Find a member" value=${name} onInput=${search} />`}
      </div>
      ${!found.length && html`<p class="empty">No member matches.</p>`}
      <div class="members">${found.slice(skip, skip + CARDS).map((each) => html`<${Member} key=${each.name} member=${each} />`)}</div>
      <${Pager} text="${count(skip + 1)} to ${count(Math.min(skip + CARDS, found.length))} of ${count(found.length)}"
        previous=${skip > 0 && link("", { ...query, skip: Math.max(0, skip - CARDS) })} next=${skip + CARDS < found.length && link("", { ...query, skip: skip + CARDS })} />
      <h2>Latest events</h2>
      <ul class="card rows events">${fleet.events.map((each) => html`<${Event} event=${each} />`)}</ul>`;
  };
  return html`<h1 tabindex="-1">Fleet</h1><${Live} path="fleet" show=${page} />`;
}
