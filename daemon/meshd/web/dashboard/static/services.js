// Services and models, with their replicas.

import { html, Live } from "./live.js";
import { Badge, counted, link } from "./parts.js";

function Service({ service }) {
  const state = service.idle ? "asleep" : service.urls.length ? "ready" : service.endpoints.length ? "starting" : service.state;
  const kind = service.model ? `model ${service.model}` : "service";
  return html`<article class="card member">
    <header><h3><a href=${link(`jobs/${service.job}`)}>${service.name ?? service.model ?? `Job ${service.job}`}</a></h3><${Badge} word=${state} /></header>
    <p class="muted small">${[kind, service.user, service.shared && "shared", `${service.urls.length} of ${counted(service.replicas, "replica")} ready`].filter(Boolean).join(" · ")}</p>
    ${service.reason && html`<p class="warn-text small">${service.reason}</p>`}
    <ul class="rows">
      ${service.endpoints.map((each) => html`<li><span>${each.member}${!each.ready && html`<span class="muted">, starting</span>`}</span><code class="right">${each.url}</code></li>`)}
    </ul>
    <p class="muted small">For an address that stays: <code>${service.model ? "meshd gateway" : `meshd forward ${service.job}`}</code></p>
  </article>`;
}

export function ServicesPage() {
  const show = ({ services }) =>
    services.length
      ? html`<div class="members services">${services.map((each) => html`<${Service} key=${each.job} service=${each} />`)}</div>`
      : html`<p class="empty">No service or model that you may call is open. Start one with <code>meshd submit --replicas 1 -- COMMAND</code>.</p>`;
  return html`<h1 tabindex="-1">Services and models</h1><${Live} path="services" every=${2} show=${show} />`;
}
