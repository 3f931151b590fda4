// The frame around every page. The address after `#` says which page it is, so any can be bookmarked.

import { Component, render } from "./vendor/preact.js";
import { FleetPage } from "./fleet.js";
import { JobPage } from "./job.js";
import { JobsPage } from "./jobs.js";
import { html, Live, outages } from "./live.js";
import { link } from "./parts.js";
import { ServicesPage } from "./services.js";
import { UsagePage } from "./usage.js";

const PAGES = [["", "Fleet", FleetPage], ["jobs", "Jobs", JobsPage], ["services", "Services", ServicesPage], ["usage", "Usage", UsagePage]];
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => (localStorage.getItem("theme") ?? (systemIsDark.matches ? "dark" : "light")) === "dark";

function applyTheme() {
  document.documentElement.style.colorScheme = isDark() ? "dark" : "light";
  dispatchEvent(new Event("theme"));
}

function switchTheme() {
  // Switching back to the system's theme follows the system again.
  isDark() === systemIsDark.matches ? localStorage.setItem("theme", isDark() ? "light" : "dark") : localStorage.removeItem("theme");
  applyTheme();
}

function route() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [page, id] = path.split("/");
  return { path, page, id, query: Object.fromEntries(new URLSearchParams(query)) };
}

class Outage extends Component {
  componentDidMount() {
    addEventListener("outage", () => this.forceUpdate());
  }

  render() {
    const [outage] = outages.values();
    document.body.classList.toggle("stale", Boolean(outage));
    const since = outage?.since && ` This is how it was at ${outage.since.toLocaleTimeString()}.`;
    return html`<div role="alert">${outage && html`<p class="outage">${outage.message}${since} Trying again…</p>`}</div>`;
  }
}

class App extends Component {
  state = route();

  componentDidMount() {
    addEventListener("hashchange", () => {
      const [before, now] = [this.state, route()];
      this.setState(now, () => {
        if (now.path !== before.path) {
          scrollTo(0, 0);
          document.querySelector("main").focus({ preventScroll: true });
        } else if (now.query.item !== before.query.item) {
          document.getElementById("output")?.focus();
        }
      });
    });
    addEventListener("theme", () => this.forceUpdate());
  }

  render(_, { page, id, query }) {
    const [, title, Page] = PAGES.find(([name]) => name === page) ?? [];
    const job = page === "jobs" && /^[0-9]{1,15}$/.test(id);
    document.title = `${job ? `Job ${id}` : (title ?? "Not found")} · meshd`;
    let content = html`<p class="empty">There is no such page. <a href="#/">See the fleet</a>.</p>`;
    if (job) content = html`<${JobPage} key=${id} id=${id} query=${query} />`;
    else if (Page && !id) content = html`<${Page} query=${query} me=${this.me} />`;
    const who = (me) => {
      if (!this.me) queueMicrotask(() => this.forceUpdate());
      this.me = me;
      return html`<span class="muted wide">${me.user}${me.admin && " (administrator)"}</span>`;
    };
    return html`<header class="top">
        <a class="brand" href="#/"><img src="/static/icon.svg" alt="" /><span class="wide">meshd</span><span class="unseen">meshd home</span></a>
        <nav aria-label="Pages">${PAGES.map(([name, text]) => html`<a href=${link(name)} aria-current=${name === page ? "page" : null}>${text}</a>`)}</nav>
        <${Live} quiet path="me" every=${null} show=${who} />
        <button onClick=${switchTheme} aria-label="Switch to the ${isDark() ? "light" : "dark"} theme">${isDark() ? "Light" : "Dark"}</button>
      </header>
      <${Outage} />
      <main tabindex="-1">${content}</main>`;
  }
}

systemIsDark.addEventListener("change", applyTheme);
applyTheme();
render(html`<${App} />`, document.body);
