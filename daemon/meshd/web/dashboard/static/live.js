// Asks the server again and again, and keeps track of whether that works.

import { Component, h } from "./vendor/preact.js";
import htm from "./vendor/htm.js";

// All text reaches the page through this, as text nodes and never as markup.
export const html = htm.bind(h);

const address = new URL(location);
if (address.searchParams.has("token")) {
  localStorage.setItem("token", address.searchParams.get("token"));
  history.replaceState(null, "", `/${address.hash}`);
}

export async function api(path, method = "GET") {
  let response, body;
  try {
    const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
    response = await fetch(`/api/${path}`, { method, headers, signal: AbortSignal.timeout(method === "GET" ? 15e3 : 6e5) });
    body = await response.json();
  } catch {
    throw { passing: true, message: "The dashboard does not answer. Is `meshd dashboard` still running?" };
  }
  if (response.ok) return body;
  const message = response.status === 503 ? `The fleet does not answer: ${body.error.message}.` : body.error.message;
  throw { passing: [401, 503].includes(response.status), message };
}

// By poller, why it has no news and when it last had some.
export const outages = new Map();
const pollers = new Set();
export const refresh = () => pollers.forEach((each) => each.poll());
document.addEventListener("visibilitychange", () => document.hidden || refresh());

function note(poller, outage) {
  const had = outages.has(poller);
  outage ? outages.set(poller, outage) : outages.delete(poller);
  if (had || outage) dispatchEvent(new Event("outage"));
}

// A subclass's `step` makes one request, and returns the seconds until the next, or null for none.
export class Poller extends Component {
  componentDidMount() {
    pollers.add(this);
    this.poll();
  }

  componentWillUnmount() {
    pollers.delete(this);
    clearTimeout(this.timer);
    note(this, null);
  }

  async poll() {
    clearTimeout(this.timer);
    if (this.asking) return void (this.again = true);
    let seconds = 1;
    this.asking = true;
    try {
      seconds = await this.step();
      this.heardAt = new Date();
      note(this, null);
    } catch (error) {
      note(this, error.passing && pollers.has(this) ? { message: error.message, since: this.heardAt } : null);
      this.setState({ error });
      if (!error.passing) seconds = 5;
    }
    if (this.again) seconds = 0;
    this.asking = this.again = false;
    // A tab that nobody looks at costs the fleet nothing.
    if (seconds !== null && pollers.has(this)) this.timer = setTimeout(() => document.hidden || this.poll(), seconds * 1000);
  }
}

class Fetched extends Poller {
  async step() {
    const data = await api(this.props.path);
    this.setState({ data, error: null });
    return this.props.every === null ? null : (this.props.every ?? 1) * data.period;
  }

  componentDidUpdate(before) {
    if (before.version !== this.props.version) this.poll();
  }

  render({ show, quiet }, { data, error }) {
    if (error && !error.passing) return quiet ? null : html`<p class="empty" role="alert">${error.message}</p>`;
    if (data) return show(data);
    return quiet ? null : html`<p class="empty" role="status">${error ? "Waiting for an answer…" : "Loading…"}</p>`;
  }
}

// Shows the latest answer at `path`. It asks again `every` so many periods, and whenever `version` changes.
export const Live = (props) => html`<${Fetched} key=${props.path} ...${props} />`;
